"""The values that pass between the policy and its driver: the gateway or the simulator.

Times that end in `_at` or `_by` are readings of the driver's clock. Those in `_s` are durations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from backends.types import Kind, Price
from router.policy.budget import Budget
from router.policy.distribution import LengthDistribution

# About 512 tokens.
PREFIX_BLOCK_BYTES = 2048
# What stands for an image in the prompt's size and hashes, whatever the size of its file.
MEDIA_PART_BYTES = 4000

# completed  a whole answer arrived
# failed     the backend gave an error, broke or timed out
# cancelled  the caller left or another attempt won, so its times are only lower bounds
# unsent     the driver never sent it
FlightStatus = Literal["completed", "failed", "cancelled", "unsent"]

# send         start the decision's flight
# hold         wait: a later `Policy.poll` gives the next decision
# unreachable  nothing is predicted to fit, and the budget says `on_miss: reject`
# overloaded   the queue is full or, with the reason `no_quota`, rate limits are spent for too long
# unavailable  some endpoints could serve it, but all of those are out of rotation
# unservable   no endpoint can serve it, now or later
Action = Literal["send", "hold", "unreachable", "overloaded", "unavailable", "unservable"]


@dataclass(frozen=True, slots=True)
class Settings:
    """The `routing` section of the config, and the teams' weights."""

    hold: bool = True
    # `None` lets a request wait for as long as its budget allows.
    max_hold_s: float | None = None
    max_queue: int = 1000
    # Of what all traffic would cost on its dearest backend.
    hedge_share: float = 0.02
    prefix_cache: bool = True
    # Of every team that has a key.
    team_weights: Mapping[str, float] = field(default_factory=dict)

    def weight(self, team: str) -> float:
        return self.team_weights.get(team, 1.0)


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    """One server. Its `name` is the backend's, unless the backend has several."""

    name: str
    backend: str
    kind: Kind
    price: Price
    # Kind, URL and model. What is learned about its speed is saved under this.
    identity: str = ""
    context_tokens: int | None = None
    # The most that it can write for a request with no token limit.
    max_output_tokens: int | None = None
    max_in_flight: int | None = None
    # A token limit that it cannot allow is lowered, and does not rule it out.
    clamps_max_tokens: bool = False

    @property
    def is_owned(self) -> bool:
        """Whether it is the operator's own engine, of limited size, and not a provider's API."""
        return self.kind in ("vllm", "tpu") or (self.kind == "openai" and not self.price.metered)


class HealthView(Protocol):
    """What the policy reads of an endpoint's health, which the driver keeps."""

    @property
    def why(self) -> str:
        """Why it is out of rotation, or was last."""

    @property
    def resting_until(self) -> float:
        """When its latest cooldown ends, or ended."""

    def limit(self, now: float) -> int | None:
        """How many attempts may be in flight: 0 is out of rotation, and `None` is no limit."""


class Constraints(Struct, frozen=True):
    """Where the caller, its key and its class allow a request to go, and what they prefer."""

    only: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    # USD per million tokens.
    max_input_price: float | None = None
    max_output_price: float | None = None
    failover: bool = True
    # Backends to try in this order, and what to rank the rest by.
    order: Sequence[str] = ()
    sort: Literal["price", "latency", "throughput"] = "price"

    @property
    def overrides_price(self) -> bool:
        return bool(self.order) or self.sort != "price"


class Request(Struct, eq=False):
    """A request as the policy knows it, which is without its text."""

    model: str
    backends: Sequence[str]
    budget: Budget
    arrived_at: float
    prompt_bytes: int
    # No tokenizer can make more tokens of this prompt. Money limits reserve this many.
    prompt_tokens_max: int
    max_tokens: int | None = None
    choices: int = 1
    streamed: bool = True
    # The sizes above are for this many prompts together. Each has the whole context to itself.
    prompts: int = 1
    # False for tokenizing, which is not billed and says nothing of an engine's speed.
    runs_model: bool = True
    key: str = ""
    # Owned capacity is shared between teams.
    team: str = ""
    # One chained hash for each whole block at the start of the prompt.
    prefix_blocks: Sequence[int] = ()
    # Images and the like. Each is counted in `prompt_bytes` as MEDIA_PART_BYTES.
    media_parts: int = 0
    # The prompt holds an earlier answer, so it may be a later turn of a conversation.
    has_history: bool = False
    constraints: Constraints = Constraints()

    # The driver keeps these up to date, as only it can know them.

    # By backend name, why it cannot serve: a missing feature or a cap.
    ruled_out: dict[str, str] = {}
    # The same by endpoint name: a failure, or a missing adapter.
    ruled_out_endpoints: dict[str, str] = {}
    # By endpoint name, when one of those that failed it may be tried again, if it can be held.
    retry_at: dict[str, float] = {}
    # By backend name, why none of its servers has been discovered yet.
    undiscovered: dict[str, str] = {}
    # The metered cost of the attempts that have ended.
    spent_usd: float = 0.0

    # The policy sets these each time that the request is routed.

    input_tokens: int = 0
    output_tokens: float = 0.0
    lengths: LengthDistribution = LengthDistribution()
    # The token limit, and the longest answer that is likely within it.
    limit_tokens: float = inf
    longest_tokens: float = inf
    # What a missed budget adds to a score.
    miss_penalty: float = 0.0
    # The budget as times on the clock. See `deadlines.set_deadlines`.
    first_token_by: float = inf
    last_token_by: float = inf
    tpot_s: float = inf
    tpot_from: float | None = None

    # The policy keeps these as the request goes on.

    flights: list["Flight"] = []
    # More turns are likely to follow it.
    in_conversation: bool = False
    # The endpoint that was last sent the longest known prefix of its prompt.
    warm_endpoint: str = ""
    # The endpoint that served the turn before it, if it continues a conversation.
    last_endpoint: str | None = None
    last_prompt_bytes: int = 0
    # The same, but only if this prompt repeats all of that one's blocks.
    repeated_bytes: int = 0
    # Its team asks for more than its share of one of its backends.
    over_share: bool = False
    was_held: bool = False
    # It is queued, and can no longer meet its budget.
    late: bool = False
    # It has waited for as long as it may: see `queue.overdue_at`.
    overdue: bool = False
    had_first_token: bool = False
    # The policy had a choice that could meet the budget, so the outcome tests the miss penalty.
    avoidable_miss: bool = False

    def change_model(self, model: str, backends: Sequence[str], blocks: Sequence[int]) -> None:
        """Start again with a fallback model. What was recognised of the prompt no longer holds."""
        self.model, self.backends, self.prefix_blocks = model, backends, blocks
        self.input_tokens = self.last_prompt_bytes = self.repeated_bytes = 0
        self.warm_endpoint, self.last_endpoint, self.retry_at = "", None, {}

    def most_output_tokens(self, spec: EndpointSpec) -> float:
        """Over all its choices, on this endpoint. `inf` if no limit is known."""
        each = self.max_tokens or spec.max_output_tokens or spec.context_tokens or inf
        return each * self.choices

    @property
    def quota_tokens(self) -> float:
        """What a provider's rate limit reserves for it."""
        return self.input_tokens + (self.max_tokens or self.output_tokens)


class Work(NamedTuple):
    """What an endpoint does in some interval or, as weights, the seconds that each unit takes."""

    calls: float = 0.0
    # Prompt tokens that delay only their own request.
    own_prefill: float = 0.0
    # Prompt tokens that delay the whole batch, and the token pairs that they attend to.
    prefill: float = 0.0
    attention: float = 0.0
    steps: float = 0.0
    # Decoding sequences, and their context tokens, each summed over the steps.
    sequences: float = 0.0
    context: float = 0.0


class CacheMatch(NamedTuple):
    """How much of a prompt an endpoint has seen before, and how much it has probably kept."""

    seen_tokens: float = 0.0
    cached_tokens: float = 0.0


class Forecast(Struct, eq=False):
    """What would happen if one request were sent to one endpoint now."""

    cache: CacheMatch = CacheMatch()
    uncached_tokens: float = 0.0
    # The batch with this request in it.
    sequences: float = 0.0
    tokens: float = 0.0
    # Until the first token: a wait for a slot or KV memory, then `work`, which takes `service_s`.
    queue_s: float = 0.0
    work: Work = Work()
    service_s: float = 0.0
    # Each later token: if no prefill comes between, and if as much does as lately.
    step_s: float = 0.0
    tpot_s: float = 0.0
    # What it does to the others: its prefill stops them once, and it makes each step longer.
    prefill_s: float = 0.0
    added_step_s: float = 0.0
    miss_risk: float = 0.0

    @property
    def ttft_s(self) -> float:
        return self.queue_s + self.service_s


class Flight(Struct, eq=False):
    """One attempt as the policy tracks it. It counts as load from its decision until it ends."""

    request: Request
    endpoint: EndpointSpec
    sent_at: float
    input_tokens: int
    # The most that it can be billed.
    worst_cost_usd: float
    forecast: Forecast = msgspec.field(default_factory=Forecast)
    hedge: bool = False
    probe: bool = False
    ended: bool = False
    first_token_due_at: float = inf
    first_token_at: float | None = None
    last_token_at: float | None = None
    # Stream events with content so far. Each holds one token or more.
    chunks: int = 0
    # Its TTFT is still to be learned from: see `EndpointModel.learn_ttft`.
    ttft_unlearned: bool = False
    # The driver sets this when the caller reads so slowly that TPOT says nothing of the backend.
    throttled: bool = False
    # The endpoint's running totals of work and of quota: when it was sent, and at its first token.
    work_before: Work = Work()
    quota_before: tuple[float, float] = (0.0, 0.0)
    work_at_first_token: Work = Work()
    # The batch's step count when it began to decode.
    started_step: float | None = None
    # See `model/engine_time.py`. It is predicted at first, and corrected when the flight ends.
    engine_s: float = 0.0
    # Once it has ended: its part of the time for which its endpoint was busy, and what that costs.
    busy_s: float = 0.0
    owned_usd: float = 0.0


# The limits of a budget. `combined` is the one deadline that those on TTFT and TPOT make for an
# answer that is not streamed.
LimitName = Literal["ttft", "tpot", "latency", "combined"]


class Candidate(Struct):
    """One endpoint as a decision saw it. Predictions run from the request's arrival."""

    endpoint: str
    backend: str
    # A word from a small fixed set, and a phrase that says more where the word is not enough.
    verdict: str
    detail: str = ""
    ttft_s: float | None = None
    latency_s: float | None = None
    cost_usd: float | None = None
    # The prompt tokens that it is expected to have cached.
    cached_tokens: float = 0.0
    # Only if it is predicted to miss: the chance of that, and the limit that it is furthest over,
    # with that limit's seconds and the predicted seconds.
    miss_risk: float | None = None
    worst_limit: tuple[LimitName, float, float] | None = None


class TeamShare(NamedTuple):
    """One team on one owned backend, over the last minute and all replicas of the gateway."""

    team: str
    backend: str
    # Its weight's part of the weights of all the teams that are using the backend.
    entitled_share: float
    # Its part of the engine time that those teams are getting.
    used_share: float
    # It asks for more than its share, so it gives way to the others.
    is_over: bool


class Move(NamedTuple):
    """A conversation's turn is sent to another endpoint than its last one was."""

    endpoint: str
    # That endpoint's verdict now, or `evicted` if it has lost the cache, or `removed`.
    why: str


class Decision(Struct):
    """What to do with a request now, and why."""

    request: Request
    action: Action
    # A word from a small fixed set: it becomes a header and a metric label.
    reason: str
    candidates: Sequence[Candidate] = ()
    chosen: Candidate | None = None
    flight: Flight | None = None
    retry_after_s: float | None = None
    moved_from: Move | None = None
    # When a held request's slack runs out. The queue is in this order.
    hold_until: float = inf
