"""All that the policy knows of one endpoint, and how each observation changes that."""

from math import inf

from backends.types import EngineLoad, Usage
from router.policy import tuning
from router.policy.model.batch import Batch
from router.policy.model.capacity import CapacityEstimate
from router.policy.model.engine_time import EngineTime
from router.policy.model.interference import Interference
from router.policy.model.long_answers import LongAnswers
from router.policy.model.prefix_cache import PrefixCacheModel
from router.policy.model.quota import QuotaModel
from router.policy.model.shares import Shares
from router.policy.model.speed import SpeedModel
from router.policy.types import (
    PREFIX_BLOCK_BYTES,
    EndpointSpec,
    Flight,
    FlightStatus,
    HealthView,
    Request,
    Work,
)


class EndpointModel:
    def __init__(self, spec: EndpointSpec, health: HealthView, shares: Shares, turn: float) -> None:
        self.spec = spec
        self.health = health
        # All endpoints of a backend have the same.
        self.shares = shares
        self.speed = SpeedModel(spec.kind)
        self.batch = Batch(self.speed)
        self.interference = Interference(self.batch, self.speed, shares)
        self.prefix_cache = PrefixCacheModel(hosted=not self.speed.batches)
        self.slots = CapacityEstimate(tuning.ASSUMED_SEQUENCES)
        self.kv = CapacityEstimate(tuning.ASSUMED_KV_TOKENS)
        self.engine_time = EngineTime(self.batch, self.speed, self._usable_slots, self.kv)
        self.long_answers = LongAnswers(self.batch, self.engine_time, shares)
        self.quota = QuotaModel()
        self.in_flight = 0
        # For round robin: among equal scores, the lowest turn is next.
        self.turn = turn
        # How long a flight lasts, on average.
        self.residence_s = 0.0
        # Requests that it might have won, but that went elsewhere, since it was last used.
        self.skipped = 0
        self.probe_after_requests = tuning.PROBE_AFTER_REQUESTS
        self.last_chunk_at = -inf
        self.gauges_show_queue = False
        self._gauges = EngineLoad(0, 0)
        self._gauges_at = -inf

    def sync(self, now: float) -> None:
        """Advance the estimate of the batch to now."""
        batch = self.batch
        if now > self._gauges_at + tuning.GAUGE_TRUST_S:
            batch.external = batch.external_tokens = 0.0
        batch.slots = self.slots.limit(now)
        batch.sync(now)

    def interference_with(
        self, request: Request, prefill_s: float, added_step_s: float, now: float, enough: float
    ) -> float:
        """A team within its share does not give way to the requests of those that are over."""
        with_all = request.team in self.shares.over or not self.shares.over
        return self.interference.penalty(prefill_s, added_step_s, now, enough, with_all)

    def has_gauges(self, now: float) -> bool:
        """Whether the engine's own gauges have been read lately."""
        return now < self._gauges_at + tuning.GAUGE_TRUST_S

    def is_serving(self, now: float) -> bool:
        """In rotation, and not a dead address: on trial after failures, or idle and gone silent."""
        limit = self.health.limit(now)
        if limit == 0 or self.has_gauges(now):
            return limit != 0
        is_in_use = self.in_flight > 0 or now < self.batch.last_exit_at + tuning.GAUGE_TRUST_S
        return limit is None and (is_in_use or self._gauges_at == -inf)

    def kv_gauge_tokens(self, now: float) -> float:
        """The KV memory that the engine says is in use, or 0 if it has not said lately."""
        usage = self._gauges.kv_usage if self.has_gauges(now) else None
        return (usage or 0) * (self.kv.reported or 0)

    def queue_length(self, now: float) -> float:
        """How many requests wait inside the engine."""
        return max(len(self.batch.waiting), self.batch.sequences - self.slots.limit(now))

    def unexplained_wait_s(self, now: float) -> float:
        """How long first tokens have been overdue, if that shows a hang or a queue."""
        overdue_s = self.batch.overdue_s(now)
        has_room = self.has_gauges(now) and not self._gauges.waiting
        return 0.0 if has_room and self.last_chunk_at > now - overdue_s else overdue_s

    def seems_hung(self, now: float) -> bool:
        """First tokens are long overdue, with nothing to show for it: no chunk, and no queue."""
        silent_s = min(self.batch.overdue_s(now), now - self.last_chunk_at)
        return silent_s > tuning.HUNG_AFTER_S and not self.gauges_show_queue

    def open(self, flight: Flight, now: float) -> None:
        request, forecast = flight.request, flight.forecast
        self.batch.add(flight, now)
        self.engine_time.open(flight)
        self.shares.charge(request.team, flight.engine_s, now)
        if self.speed.batches and len(self.shares.settings.team_weights) > 1:
            self.long_answers.check(now)
        if self.speed.batches:
            self.interference.protect(flight)
        in_blocks = len(request.prefix_blocks) * PREFIX_BLOCK_BYTES / max(request.prompt_bytes, 1)
        loose_tokens = flight.input_tokens * max(1 - in_blocks, 0.0) + request.output_tokens
        self.prefix_cache.use(request.prefix_blocks, now, loose_tokens)
        self.prefix_cache.sent(1, flight.input_tokens, forecast.cache.cached_tokens, own=True)
        self.quota.take(flight, now)
        self.skipped = 0
        if flight.probe:
            doubled = 2 * self.probe_after_requests
            self.probe_after_requests = min(doubled, tuning.PROBE_AFTER_MAX_REQUESTS)
            self.speed.expect_recovery()
        else:
            self.probe_after_requests = tuning.PROBE_AFTER_REQUESTS

    def first_token(self, flight: Flight, now: float) -> None:
        self.sync(now)
        flight.first_token_at = now
        flight.request.had_first_token = True
        self.batch.first_token(flight, now)
        flight.work_at_first_token = self.batch.totals()
        speed = self.speed
        factor = min(speed.ttft_error.factor(tuning.LATE_SCALES), tuning.LATE_MAX_FACTOR)
        expected_s = speed.seconds(flight.forecast.work)
        late = now - flight.sent_at > tuning.LATE_GRACE_S + expected_s * factor
        queued = speed.batches and self._learn_capacity(flight, late, now)
        # Time in the engine's queue says nothing of its speed.
        flight.ttft_unlearned = not (queued or flight.forecast.queue_s)
        if not late:
            self.learn_ttft(flight, now)

    def learn_ttft(self, flight: Flight, now: float) -> None:
        """A late first token counts only once its stream has gone on for a few chunks.

        Until then it may be a buffered answer, such as a tool call, which the engine began in time.
        """
        if flight.ttft_unlearned and flight.first_token_at is not None:
            flight.ttft_unlearned = False
            self.speed.learn_ttft(flight.forecast.work, flight.first_token_at - flight.sent_at, now)

    def finish(self, flight: Flight, status: FlightStatus, usage: Usage | None, now: float) -> None:
        flight.ended = True
        try:
            self.sync(now)
            predicted_s = flight.engine_s
            self.engine_time.finish(flight, status, usage)
            self.shares.correct(flight.request.team, flight.engine_s - predicted_s, now)
            if status == "completed":
                self.long_answers.note_end(flight)
                self._learn_from_answer(flight, usage, now)
            elif status == "unsent":
                self.quota.give_back(flight, now)
            elif status == "cancelled" and flight.request.streamed and flight.started_step is None:
                self._learn_from_silence(flight, now)
        finally:
            self.batch.remove(flight, now)

    def observe_load(self, load: EngineLoad, now: float) -> None:
        if max(load.running, load.waiting) > tuning.MAX_GAUGE_REQUESTS:
            return
        self.sync(now)
        batch, before = self.batch, self._gauges
        self._gauges, self._gauges_at = load, now
        self.prefix_cache.learn_from_gauges(load)
        # Of two readings in a row the lower is believed, so that one wild reading changes nothing.
        running = min(load.running, before.running)
        requests = min(load.running + load.waiting, before.running + before.waiting)
        unexplained = max(requests - batch.own - batch.peers.sequences, 0)
        batch.external += tuning.EXTERNAL_LOAD_GAIN * (unexplained - batch.external)
        if load.kv_capacity_tokens:
            self.kv.reported = load.kv_capacity_tokens
        if batch.external < tuning.MIN_EXTERNAL_SEQUENCES:
            batch.external_tokens = 0.0
        elif load.kv_usage is not None and self.kv.reported:
            known_tokens = batch.context_tokens + batch.peers.tokens
            used_tokens = min(load.kv_usage, 1.0) * self.kv.reported
            batch.external_tokens = max(used_tokens - known_tokens, 0.0)

        # Requests also wait briefly for their turn at prefill. Only a queue in two readings in a
        # row, at the same peak, shows that the engine is full.
        self.slots.saw_running(running)
        self.gauges_show_queue = load.waiting > 0 and before.waiting > 0
        if self.gauges_show_queue and load.running == before.running >= 1:
            # Without a reported capacity, external load's tokens are unknown. Its count is not.
            tokens_known = self.kv.reported or batch.external < tuning.MIN_EXTERNAL_SEQUENCES
            kv_is_full = tokens_known and (load.kv_usage or 0) > tuning.KV_FULL_SHARE
            if load.running >= self.slots.peak:
                (self.kv if kv_is_full else self.slots).saw_queueing(now)
            elif not (kv_is_full or batch.backlog_s(now)):
                self.slots.saw_queueing_below_peak(running, now)

    def _usable_slots(self) -> float:
        return min(self.slots.last_limit, self.spec.max_in_flight or inf)

    def _learn_capacity(self, flight: Flight, late: bool, now: float) -> bool:
        """Whether a first token shows that the flight queued for a slot or for KV memory.

        It did if it is late, another flight left meanwhile, and the batch is still at its peak.
        """
        batch, forecast = self.batch, flight.forecast
        has_gauges = self.has_gauges(now)
        waited_for_exit = late and batch.last_exit_at > flight.sent_at
        running = batch.decoding + batch.others
        if batch.peers.sequences and has_gauges:
            # The other replicas' counts include requests that are queued, or have just ended.
            running = min(running, self._gauges.running)
        queued = False
        for capacity, wanted, level in (
            (self.slots, forecast.sequences, running),
            (self.kv, forecast.tokens, batch.context_tokens + batch.others_tokens),
        ):
            if waited_for_exit and wanted > capacity.peak > level / tuning.AT_PEAK_FACTOR:
                capacity.saw_queueing(now)
                queued = True
            elif waited_for_exit and not has_gauges and level < wanted <= capacity.peak:
                capacity.saw_queueing_below_peak(level, now)
            capacity.saw_running(level)
        return queued

    def _learn_from_silence(self, flight: Flight, now: float) -> None:
        """A cancelled flight's wait is a lower bound on TTFT: news only if above the prediction."""
        forecast, waited_s = flight.forecast, now - flight.sent_at
        had_room = not forecast.queue_s and forecast.sequences <= max(self.slots.peak, 1)
        if had_room and waited_s > self.speed.seconds(forecast.work):
            self.speed.learn_ttft(forecast.work, waited_s, now)

    def _learn_from_answer(self, flight: Flight, usage: Usage | None, now: float) -> None:
        request, forecast = flight.request, flight.forecast
        gain = tuning.RESIDENCE_GAIN if self.residence_s else 1
        self.residence_s += (now - flight.sent_at - self.residence_s) * gain
        self.prefix_cache.use(request.prefix_blocks, now)
        if usage:
            self.quota.correct(flight, usage, now)
            self.prefix_cache.learn_from_usage(
                request, forecast.cache, usage.input_tokens, usage.cached_tokens
            )
        # A chunk can hold any number of tokens, so only the usage says how many steps there were.
        steps = (usage.output_tokens if usage else flight.chunks) // request.choices
        if flight.first_token_at is not None and flight.last_token_at is not None:
            decode_s = flight.last_token_at - flight.first_token_at
            came_at_once = decode_s < tuning.AT_ONCE_SHARE * (steps - 1) * forecast.step_s
            buffered = came_at_once and flight.chunks < tuning.STREAMING_CHUNKS
            self.speed.buffered_share += tuning.BUFFERED_SHARE_GAIN * (
                buffered - self.speed.buffered_share
            )
            if not buffered:
                self.learn_ttft(flight, now)
                size = min(max(steps / flight.chunks, 1), tuning.MAX_TOKENS_PER_CHUNK)
                self.speed.tokens_per_chunk += tuning.CHUNK_GAIN * (
                    size - self.speed.tokens_per_chunk
                )
                if steps > 1 and not flight.throttled:
                    work = self.batch.work_since(flight.work_at_first_token, steps - 1)
                    self.speed.learn_tpot(work, decode_s, now)
                return
        self.batch.start(flight)
        if usage and not forecast.queue_s:
            self._learn_from_unstreamed(flight, max(steps, 1), now)

    def _learn_from_unstreamed(self, flight: Flight, steps: int, now: float) -> None:
        forecast, speed, took_s = flight.forecast, self.speed, now - flight.sent_at
        self.kv.saw_running(forecast.tokens)
        if speed.was_just_fitted(now) and forecast.sequences <= self.slots.peak:
            return
        shared_work = self.batch.work_since(flight.work_before, steps)
        work = Work(1, forecast.uncached_tokens, *shared_work[2:])
        # Without gauges, only an answer that came in time shows that it had a slot.
        in_time = took_s < tuning.UNQUEUED_FACTOR * speed.seconds(work)
        if in_time and self._gauges_at < flight.sent_at:
            self.slots.saw_running(forecast.sequences)
        speed.learn_unstreamed(work, took_s, now)
