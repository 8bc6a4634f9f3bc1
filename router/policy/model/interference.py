"""Interference: how much risk one more request adds to those that an engine is already running.

Most misses are caused by a later request, whose prefill stops every stream for a while. Running
flights are kept in a heap, by the latest time at which their decoding can resume and still be safe.
That time only moves later as an answer advances. So an entry is refreshed only when a prefill would
run past it, and a decision looks at few flights however many are running.

Flights of teams that are over their share have a heap of their own, as the other teams do not
give way to them.
"""

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from router.policy import tuning
from router.policy.deadlines import overrun_risk, resume_by
from router.policy.model.batch import Batch
from router.policy.model.shares import Shares
from router.policy.model.speed import SpeedModel
from router.policy.types import Flight

_Heap = list[tuple[float, int, Flight]]


class Interference:
    def __init__(self, batch: Batch, speed: SpeedModel, shares: Shares) -> None:
        self._batch = batch
        self._speed = speed
        self._shares = shares
        self._within_share: _Heap = []
        self._over_share: _Heap = []
        # The teams whose flights are in the second heap.
        self._over = shares.over
        self._order = count()

    def protect(self, flight: Flight) -> None:
        request = flight.request
        if request.first_token_by == request.last_token_by == request.tpot_s == inf:
            return
        if len(self._within_share) + len(self._over_share) > 2 * self._batch.own + 16:
            self._rebuild()
        heap = self._over_share if request.team in self._over else self._within_share
        heappush(heap, (flight.sent_at, next(self._order), flight))

    def penalty(
        self, prefill_s: float, added_step_s: float, now: float, enough: float, with_all: bool
    ) -> float:
        """The score of the misses to expect from this prefill, and from steps this much longer.

        Counting stops at `enough`. Without `with_all`, it leaves out teams over their share.
        """
        peers = self._batch.peers
        penalty = peers.interference(prefill_s, with_all) if peers.penalties else 0.0
        return penalty + self.own_penalty(prefill_s, added_step_s, now, enough - penalty, with_all)

    def own_penalty(
        self, prefill_s: float, added_step_s: float, now: float, enough: float, with_all: bool
    ) -> float:
        """The part of the penalty that is for this replica's requests."""
        if self._over is not self._shares.over:
            self._rebuild()
        penalty = self._penalty(self._within_share, prefill_s, added_step_s, now, enough)
        if with_all and self._over_share:
            left = enough - penalty
            # The other teams' prefills will pause them too, and cannot be kept away.
            prefill_s += tuning.OVER_SHARE_DELAY_S * self._shares.within_load
            penalty += self._penalty(self._over_share, prefill_s, added_step_s, now, left)
        return penalty

    def _rebuild(self) -> None:
        """Drop the flights that have ended, and put each of the others in its team's heap."""
        over = self._over = self._shares.over
        entries = [it for it in self._within_share + self._over_share if not it[2].ended]
        self._within_share = [it for it in entries if it[2].request.team not in over]
        self._over_share = [it for it in entries if it[2].request.team in over]
        heapify(self._within_share)
        heapify(self._over_share)

    def _penalty(
        self, heap: _Heap, prefill_s: float, added_step_s: float, now: float, enough: float
    ) -> float:
        batch, speed = self._batch, self._speed
        step_s = batch.step_s() * speed.tpot_error.factor(tuning.INTERFERENCE_MARGIN_SCALES)
        slower_step_s = step_s + added_step_s
        margin = speed.ttft_error.factor(tuning.INTERFERENCE_MARGIN_SCALES)
        prefill_s *= margin
        # When decoding resumes: without the new request, and with it.
        resume_at = now + batch.backlog_s(now) * margin
        delayed_at = resume_at + prefill_s
        horizon = delayed_at + tuning.INTERFERENCE_HORIZON_STEPS * added_step_s

        penalty, checked = 0.0, []
        for _ in range(tuning.INTERFERENCE_MAX_REQUESTS):
            if not heap or heap[0][0] >= horizon or penalty >= enough:
                break
            _, order, flight = heappop(heap)
            if flight.ended:
                continue
            request, first_token_at = flight.request, flight.first_token_at
            tokens = batch.progress(flight)
            added_risk, safe_until = 0.0, now + tuning.INTERFERENCE_RECHECK_S
            if first_token_at is None:
                first_token_at = flight.first_token_due_at
                if flight.started_step is None:
                    prefill_starts_at = first_token_at - flight.forecast.prefill_s - step_s
                    if request.first_token_by < inf and prefill_starts_at > now:
                        added_risk, safe_until = self._added_ttft_risk(flight, prefill_s), now
                    # The new request takes as long to reach the engine as this one did, so all of
                    # its prefill comes after this one's first token.
                    first_token_at -= speed.weights.calls + step_s
            elif first_token_at > request.first_token_by:
                continue  # It has missed already.
            elif request.last_token_by == request.tpot_s == inf:
                continue  # It has met its budget already.

            if (by := resume_by(request, tokens, slower_step_s, first_token_at)) < safe_until:
                safe_until = by
            if safe_until < delayed_at:
                after = overrun_risk(request, tokens, delayed_at, slower_step_s, first_token_at)
                if after > 0:
                    before = overrun_risk(request, tokens, resume_at, step_s, first_token_at)
                    added_risk += after - before
                    if before > tuning.HOPELESS_RISK:
                        safe_until = horizon + tuning.HOPELESS_SKIP_S
            penalty += added_risk * request.miss_penalty
            checked.append((safe_until, order, flight))
        for entry in checked:
            heappush(heap, entry)
        return penalty

    def _added_ttft_risk(self, flight: Flight, prefill_s: float) -> float:
        """A flight's prefill has not begun, so the new request's may share its step."""
        risk = self._speed.ttft_error.risk
        ttft_s = flight.first_token_due_at - flight.sent_at
        limit_s = flight.request.first_token_by - flight.sent_at
        return risk(ttft_s + prefill_s, limit_s) - risk(ttft_s, limit_s)
