"""An estimate of what an engine is running, as a few sums that cost the same at any load.

A flight is `waiting` until its first token, and then `decoding`. A stream shows when that is. An
unstreamed flight shows nothing until it ends, so it is assumed to start when it was predicted to.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from math import exp, inf

from router.policy import tuning
from router.policy.model.speed import SpeedModel
from router.policy.types import Flight, Work

# Replicas tell each other the interference of prefills this long. It is part of their format.
PEER_PREFILLS_S = (0.03, 0.06, 0.11, 0.2, 0.4, 0.8, 3.0)


@dataclass(frozen=True, slots=True)
class PeerLoad:
    """What the other replicas of the gateway have on an endpoint."""

    sequences: float = 0.0
    tokens: float = 0.0
    # When their prefill will be done, which includes any wait behind this replica's.
    prefill_done_at: float = -inf
    # The interference of each of PEER_PREFILLS_S with their requests: with all of them, and with
    # those of teams within their share.
    penalties: Sequence[float] = ()
    within_share_penalties: Sequence[float] = ()

    def interference(self, prefill_s: float, with_all: bool) -> float:
        """Interpolated between the reported points."""
        low_s = low = 0.0
        penalties = self.penalties if with_all else self.within_share_penalties
        for high_s, high in zip(PEER_PREFILLS_S, penalties, strict=False):
            if prefill_s < high_s:
                return low + (high - low) * (prefill_s - low_s) / (high_s - low_s)
            low_s, low = high_s, high
        return low


class Batch:
    def __init__(self, speed: SpeedModel) -> None:
        self._speed = speed
        self.slots = inf
        # This gateway's flights: all of them, those decoding, and those yet to begin.
        self.own = 0
        self.decoding = 0
        self.context_tokens = self._decoding_prompt_tokens = 0.0
        self.waiting: OrderedDict[Flight, None] = OrderedDict()
        self._waiting_tokens = 0
        self._waiting_prefill_s = self._waiting_uncached = self._waiting_attention = 0.0
        self.peers = PeerLoad()
        # Load that bypasses the gateway, and that only the engine's gauges show.
        self.external = self.external_tokens = 0.0
        # When the prefill that has been sent will be done, and when a flight last left.
        self.prefill_done_at = self.last_exit_at = -inf
        # The share of recent time that went to prefill.
        self.prefill_share = 0.0

        # Running totals: of this gateway's prompts, and of all the work done.
        self.sent_prefill = self.sent_attention = 0.0
        self.steps = 0.0
        # This gateway's part of the time for which the engine has had work.
        self.busy_s = 0.0
        self._prefill = self._attention = self._sequence_steps = self._context_steps = 0.0
        self._synced_at: float | None = None

    @property
    def others(self) -> float:
        return self.peers.sequences + self.external

    @property
    def others_tokens(self) -> float:
        return self.peers.tokens + self.external_tokens

    @property
    def sequences(self) -> float:
        return self.own + self.peers.sequences + self.external

    @property
    def tokens(self) -> float:
        return self.context_tokens + self._waiting_tokens + self.peers.tokens + self.external_tokens

    @property
    def own_tokens(self) -> float:
        return self.context_tokens + self._waiting_tokens

    @property
    def written_share(self) -> float:
        """The part of the decoding flights' context that is their answers so far."""
        return 1 - self._decoding_prompt_tokens / self.context_tokens if self.decoding else 0.0

    def backlog_s(self, now: float) -> float:
        """How long the prefill that has been sent will still take."""
        prefill_done_at = (
            self.prefill_done_at
            if self.prefill_done_at > self.peers.prefill_done_at
            else self.peers.prefill_done_at
        )
        return prefill_done_at - now if prefill_done_at > now else 0.0

    def step_s(self) -> float:
        """A step with no prefill, once everything that has been sent is decoding."""
        weights = self._speed.weights
        if not self._speed.batches:
            return weights.steps
        sequences, tokens = self.sequences, self.tokens
        if sequences > self.slots:
            sequences, tokens = self.slots, tokens * self.slots / sequences
        return weights.steps + weights.sequences * sequences + weights.context * tokens

    def progress(self, flight: Flight) -> float:
        """How many tokens a flight has written. Its chunks say so only if each holds one."""
        by_steps = 1.0 if flight.started_step is None else 1 + self.steps - flight.started_step
        by_chunks = flight.chunks * self._speed.tokens_per_chunk
        if 0 < by_chunks < by_steps:
            return by_chunks
        return by_steps if by_steps > flight.chunks else flight.chunks

    def overdue_s(self, now: float) -> float:
        """How late the second oldest waiting flight is: one alone may have its own reasons."""
        for flight in islice(self.waiting, 1, None):
            return max(now - flight.first_token_due_at, 0.0)
        return 0.0

    def sync(self, now: float) -> None:
        """Advance the estimate to now."""
        while self.waiting:
            head = next(iter(self.waiting))
            if (
                head.request.streamed
                or head.first_token_due_at > now
                or self.decoding >= self.slots
            ):
                break
            self._run_until(head.first_token_due_at)
            self.start(head)
        self._run_until(now)

    def _run_until(self, now: float) -> None:
        since = self._synced_at
        if since is not None and now <= since:
            return
        self._synced_at = now
        if since is None:
            return
        elapsed_s = now - since
        prefilling_s = (
            min(self.prefill_done_at - since, elapsed_s) if self.prefill_done_at > since else 0.0
        )
        if self.own:
            external = self.external if self.external >= tuning.MIN_EXTERNAL_SEQUENCES else 0.0
            self.busy_s += elapsed_s * self.own / (self.own + self.peers.sequences + external)
        else:
            self._speed.decay_errors(elapsed_s)
        kept = exp(-elapsed_s / tuning.PREFILL_SHARE_WINDOW_S)
        self.prefill_share = kept * self.prefill_share + (1 - kept) * prefilling_s / elapsed_s
        if decoding := self.decoding:
            steps = (elapsed_s - prefilling_s) / self.step_s()
            growth = steps * decoding
            self.steps += steps
            self._sequence_steps += steps * min(decoding + self.others, self.slots)
            self._context_steps += steps * (self.context_tokens + growth / 2 + self.others_tokens)
            self.context_tokens += growth

    def _prefilled(self) -> tuple[float, float]:
        """Totals of prefill, with the part of the waiting prompts that should be done by now."""
        if not self._waiting_prefill_s or self._synced_at is None:
            return self._prefill, self._attention
        left = max(self.prefill_done_at - self._synced_at, 0.0) / self._waiting_prefill_s
        done = max(1 - left, 0.0)
        return (
            self._prefill + done * self._waiting_uncached,
            self._attention + done * self._waiting_attention,
        )

    def totals(self) -> Work:
        prefill, attention = self._prefilled()
        return Work(0, 0, prefill, attention, self.steps, self._sequence_steps, self._context_steps)

    def work_since(self, then: Work, steps: int) -> Work:
        """The work since the totals were `then`, scaled to the steps that were really taken."""
        modelled = self.steps - then.steps
        if modelled > 0:
            sequences = (self._sequence_steps - then.sequences) / modelled
            context = (self._context_steps - then.context) / modelled
        else:
            sequences, context = self.decoding, self.context_tokens
        prefill, attention = self._prefilled()
        prefill, attention = max(prefill - then.prefill, 0.0), max(attention - then.attention, 0.0)
        return Work(0, 0, prefill, attention, steps, steps * sequences, steps * context)

    def add(self, flight: Flight, now: float) -> None:
        flight.work_before = self.totals()
        self.own += 1
        self.sent_prefill += flight.forecast.uncached_tokens
        self.sent_attention += flight.forecast.work.attention
        self.waiting[flight] = None
        self._waiting_tokens += flight.input_tokens
        self._waiting_prefill_s += flight.forecast.prefill_s
        self._waiting_uncached += flight.forecast.uncached_tokens
        self._waiting_attention += flight.forecast.work.attention
        self.prefill_done_at = (
            max(self.prefill_done_at, self.peers.prefill_done_at, now) + flight.forecast.prefill_s
        )

    def add_peer_prefill(self, tokens: float, attention: float) -> None:
        self._prefill += tokens
        self._attention += attention
        weights = self._speed.weights
        prefill_s = weights.prefill * tokens + weights.attention * attention
        self.prefill_share += prefill_s / tuning.PREFILL_SHARE_WINDOW_S

    def start(self, flight: Flight) -> None:
        """Count a flight as decoding, if it is not yet."""
        if flight.started_step is not None:
            return
        self._leave_queue(flight)
        flight.started_step = self.steps
        self.decoding += 1
        self.context_tokens += flight.input_tokens
        self._decoding_prompt_tokens += flight.input_tokens
        self._prefill += flight.forecast.uncached_tokens
        self._attention += flight.forecast.work.attention

    def first_token(self, flight: Flight, now: float) -> None:
        if flight.started_step is not None:
            return
        # An engine starts requests in order, so those sent earlier are decoding too, if silently.
        while (head := next(iter(self.waiting))) is not flight and head.first_token_due_at < now:
            self.start(head)
        self.start(flight)
        self.prefill_done_at = now + self._waiting_prefill_s

    def remove(self, flight: Flight, now: float) -> None:
        self.own -= 1
        self.last_exit_at = now
        if flight.started_step is None:
            self._leave_queue(flight)
            self.prefill_done_at = min(self.prefill_done_at, now + self._waiting_prefill_s)
            return
        self.decoding -= 1
        self._decoding_prompt_tokens -= flight.input_tokens
        held = flight.input_tokens + self.steps - flight.started_step
        # An idle engine is set to exactly 0, so that rounding errors do not add up.
        self.context_tokens = self.context_tokens - held if self.decoding else 0.0

    def _leave_queue(self, flight: Flight) -> None:
        del self.waiting[flight]
        self._waiting_tokens -= flight.input_tokens
        if self.waiting:
            self._waiting_prefill_s -= flight.forecast.prefill_s
            self._waiting_uncached -= flight.forecast.uncached_tokens
            self._waiting_attention -= flight.forecast.work.attention
        else:
            self._waiting_prefill_s = self._waiting_uncached = self._waiting_attention = 0.0
