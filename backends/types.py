"""What a backend says about itself: plain values that the policy can use without any I/O."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

Kind = Literal["vllm", "groq", "tpu", "openai"]

# The rule of thumb for text whose tokens nobody has counted.
BYTES_PER_TOKEN = 4
# The length assumed of an answer with no token limit, until real ones have been seen.
DEFAULT_OUTPUT_TOKENS = 300


@dataclass(frozen=True, slots=True)
class Price:
    """Token prices are USD per million. `hourly` is paid per endpoint, busy or idle."""

    input: float = 0.0
    output: float = 0.0
    cached_input: float | None = None
    hourly: float = 0.0

    @property
    def metered(self) -> bool:
        return self.input > 0 or self.output > 0

    def describe(self) -> str:
        parts = [f"{self.input:g} in, {self.output:g} out per 1M"] if self.metered else []
        if self.hourly:
            parts.append(f"{self.hourly:g} an hour")
        return ", ".join(parts) or "owned"

    def cost_usd(
        self, input_tokens: float, output_tokens: float, cached_tokens: float = 0
    ) -> float:
        cached_price = self.input if self.cached_input is None else self.cached_input
        return (
            (input_tokens - cached_tokens) * self.input
            + cached_tokens * cached_price
            + output_tokens * self.output
        ) / 1e6


class Usage(Struct, frozen=True):
    """Token counts of one attempt. Cached tokens are part of the input."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """One reading of an engine's own gauges, which count every client's requests."""

    running: int
    waiting: int
    kv_usage: float | None = None
    kv_capacity_tokens: int | None = None
    # Running totals of prompt tokens: looked up in the prefix cache, and found there.
    cache_queries: float | None = None
    cache_hits: float | None = None
    # vLLM's sleep mode. It then takes requests, and runs none.
    asleep: bool = False


@dataclass(frozen=True, slots=True)
class Bucket:
    """A rate limit that refills steadily: `limit` units in each `window_s`."""

    limit: float
    remaining: float
    window_s: float


@dataclass(frozen=True, slots=True)
class Quota:
    """A provider's rate limits, as the headers of one reply gave them."""

    tokens: Bucket | None = None
    requests: Bucket | None = None
