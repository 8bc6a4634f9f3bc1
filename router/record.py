"""What was observed of one request: the single record that telemetry and the ledger read.

It holds no prompt, answer or key; `key` is the key's name in the config.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from backends.payload import Operation
from backends.types import EngineLoad, Kind, Price, Quota
from router.policy.budget import Budget
from router.policy.types import Candidate, Decision, Move

Result = Literal["met", "missed", "rejected", "cancelled"]
Role = Literal["first", "hedge", "failover", "continuation"]
# down: not discovered yet, serving another model, or not answering polls. resting: in a cooldown.
# open, half_open: its breaker's states. draining, drained: taken out of service, with and without
# attempts in flight.
EndpointState = Literal["up", "down", "resting", "open", "half_open", "draining", "drained"]


class AttemptRecord(Struct):
    """One call to one endpoint. Its times are seconds since the request's arrival."""

    backend: str
    endpoint: str
    upstream_model: str
    # The decision that started it.
    reason: str
    chosen: Candidate
    candidates: Sequence[Candidate]
    role: Role
    sent_s: float
    first_token_s: float | None = None
    ended_s: float = 0.0
    status: Literal["completed", "failed", "cancelled"] = "cancelled"
    error_code: str | None = None
    # Its output reached the caller.
    delivered: bool = False
    # Stream events with content that were passed on, each counted at once as one token.
    deltas: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0
    # Its part of the time for which its endpoint was busy, and that time's hourly price.
    busy_s: float = 0.0
    owned_usd: float = 0.0
    # The backend reported no usage, so the tokens and the cost are the gateway's estimate.
    estimated: bool = False
    # The caller read so slowly that the times after the first token say nothing of the backend.
    throttled: bool = False
    moved_from: Move | None = None
    # What was changed in the request for this backend, in words.
    changes: Sequence[str] = ()

    @property
    def reason_given(self) -> str:
        """What a caller who gets this attempt's answer is told."""
        return "failover" if self.role == "failover" else self.reason


class RequestRecord(Struct):
    request_id: str
    # Seconds since the Unix epoch.
    arrived_unix_s: float
    model: str
    key: str
    budget: Budget
    streamed: bool
    max_tokens: int | None
    prompt_bytes: int
    operation: Operation = "chat"
    team: str = ""
    # The model that was asked for, if `model` is one of its fallbacks.
    fallback_from: str | None = None
    upload_s: float = 0.0
    # The caller's W3C trace context.
    traceparent: str | None = None
    tracestate: str | None = None
    # The last decision, which for a refused request is the only one.
    reason: str = ""
    candidates: Sequence[Candidate] = ()
    attempts: list[AttemptRecord] = []
    # The backend whose answer or error the caller got; empty if none was tried.
    backend: str = ""
    result: Result = "cancelled"
    status: int = 200
    error_code: str | None = None
    # Of the answer that the caller got, whole or not.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # Of every attempt.
    cost_usd: float = 0.0
    ttft_s: float | None = None
    latency_s: float = 0.0
    # In the queue, or waiting for a failed endpoint to come back.
    held_s: float = 0.0
    # From arrival to the first dispatch, less the upload and the time held.
    gateway_delay_s: float = 0.0
    # Its place among the recent requests, by when it ended or, while open, by when it began.
    position: int = 0

    @property
    def answered(self) -> bool:
        """It has ended, and the caller got a whole answer."""
        return self.result in ("met", "missed") and self.error_code is None

    @property
    def tpot_s(self) -> float | None:
        if self.ttft_s is None or self.output_tokens < 2:
            return None
        return (self.latency_s - self.ttft_s) / (self.output_tokens - 1)

    @property
    def first_delivered(self) -> AttemptRecord | None:
        for attempt in self.attempts:
            if attempt.delivered:
                return attempt
        return None

    @property
    def moved_from(self) -> Move | None:
        """That of the attempt whose answer the caller got, or else of the latest."""
        return (self.first_delivered or self.attempts[-1]).moved_from if self.attempts else None

    def fastest_cost_usd(self, delivered: AttemptRecord, prices: Mapping[str, Price]) -> float:
        """The answer's tokens, priced on the endpoint that was predicted to finish it first."""
        fastest = delivered.chosen
        for candidate in delivered.candidates:
            if candidate.latency_s and candidate.latency_s < (fastest.latency_s or 0):
                fastest = candidate
        price = prices.get(fastest.endpoint)
        if price is None or fastest.endpoint == delivered.endpoint:
            return delivered.cost_usd
        return price.cost_usd(self.input_tokens, self.output_tokens, self.cached_tokens)

    def note_decision(self, decision: Decision) -> None:
        self.reason, self.candidates = decision.reason, decision.candidates

    def add_up(self, prompt_tokens: int | None) -> None:
        """Total the attempts. `prompt_tokens` is the count from a stream that then broke."""
        self.cost_usd = round(sum([attempt.cost_usd for attempt in self.attempts], 0.0), 12)
        if delivered := [attempt for attempt in self.attempts if attempt.delivered]:
            first, last = delivered[0], delivered[-1]
            self.output_tokens = sum(attempt.output_tokens for attempt in delivered)
            self.input_tokens, self.cached_tokens = first.input_tokens, first.cached_tokens
            if first.estimated and not last.estimated:
                # A continuation's prompt is the caller's, plus the answer so far.
                earlier_output = self.output_tokens - last.output_tokens
                self.input_tokens = prompt_tokens or max(last.input_tokens - earlier_output, 0)


@dataclass(frozen=True, slots=True)
class Slowdown:
    """How slow the policy believes an endpoint to be, apart from its load."""

    # A typical answer's predicted time, over the least that this has been.
    ratio: float
    measured_s_ago: float


@dataclass(frozen=True, slots=True)
class EndpointStatus:
    """One endpoint at one moment, for gauges and the status page."""

    name: str
    backend: str
    kind: Kind
    # Both are unknown until the server has been found.
    upstream_model: str | None
    price: Price | None
    watts: float | None
    state: EndpointState
    # Why it is not `up`.
    why: str
    in_flight: int
    load: EngineLoad | None
    quota: Quota | None
    # It is up or resting, or its breaker is half open after an outage that is known to be over.
    healthy: bool
    # Since a poll or a request last showed whether it works. `None` if nothing has yet.
    checked_s_ago: float | None
    # `None` until its speed has been learned.
    slowdown: Slowdown | None


def backend_of(endpoint: str) -> str:
    """An endpoint is named `backend`, `backend#2` or `backend@address`. It may be gone by now."""
    return endpoint.partition("#")[0].partition("@")[0]
