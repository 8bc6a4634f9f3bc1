"""Queue: whether a request should wait in the gateway, and the order of those that do.

A request waits for one of two reasons:

    held    it has slack, and a better score is likely soon. It leaves in time to meet its budget.
    queued  there is nowhere to spill, and sending it now is impossible or would cost others their
            budgets. It leaves when there is room, even if that is too late for its own.

Requests of one class that can use the same endpoints share a lane, most urgent first. Only the head
of a lane is tried, so the cost of polling does not grow with the number waiting. A team that is
over its share has lanes of its own, which come after the others.

Each model has `max_queue` places. When they are all taken, the team with the most of them for its
weight loses its newest.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf, log
from operator import attrgetter

from router.policy import tuning
from router.policy.model import forecast as forecasts
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Request, Settings

# (hold until, ticket, request). An entry is void once its request has left or has a newer ticket.
_Entry = tuple[float, int, Request]


@dataclass(slots=True)
class _Lane:
    backends: Sequence[str]
    entries: list[_Entry] = field(default_factory=list)
    size: int = 0
    due_at: float = inf
    # Its head is waiting for some attempt to end.
    needs_room: bool = False


@dataclass(slots=True)
class _Backlog:
    """One model's waiting requests."""

    by_team: dict[str, dict[Request, None]] = field(default_factory=dict)
    size: int = 0

    def is_crowded_by(self, team: str, settings: Settings) -> bool:
        """Whether the queue is crowded, and the team has its weight's part of that or more."""
        crowd = tuning.CROWDED_QUEUE_SHARE * settings.max_queue
        if self.size < crowd:
            return False
        share = settings.weight(team) / sum(map(settings.weight, self.by_team.keys() | {team}))
        return len(self.by_team.get(team, ())) >= share * crowd

    def has_place_for(self, team: str, settings: Settings) -> bool:
        if self.size < settings.max_queue:
            return True
        places = (len(self.by_team.get(team, ())) + 1) / settings.weight(team)
        return places < self._places_per_weight(self.longest(settings), settings)

    def longest(self, settings: Settings) -> str:
        return max(self.by_team, key=lambda team: self._places_per_weight(team, settings))

    def _places_per_weight(self, team: str, settings: Settings) -> float:
        return len(self.by_team[team]) / settings.weight(team)


class Queue:
    def __init__(self) -> None:
        # When `pop_due` next has a request.
        self.due_at = inf
        self._lanes: dict[Hashable, _Lane] = {}
        self._places: dict[Request, tuple[Hashable, int, _Backlog]] = {}
        self._backlogs: defaultdict[str, _Backlog] = defaultdict(_Backlog)
        # They have lost their places to another team, and are to be decided again at once.
        self._displaced: dict[Request, None] = {}
        self._tickets = count()
        # It grows with each admission. At 1, an overdue request goes next.
        self._overdue_credit = 0.0

    def decide(
        self, request: Request, ranking: Ranking, settings: Settings, now: float
    ) -> Decision | None:
        """Hold the request, or refuse it as the queue is full. `None` if it should be sent now."""
        options, best, backlog = ranking.options, ranking.options[0], self._backlogs[request.model]
        budget, ends_at = request.budget, overdue_at(request, settings)
        may_wait = settings.hold and not request.constraints.overrides_price

        crowded = backlog.is_crowded_by(request.team, settings)
        has_place = request.was_held or backlog.has_place_for(request.team, settings)
        may_hold = may_wait and budget.may_hold and has_place and (request.was_held or not crowded)
        if may_hold and now < ends_at and (hold_s := _hold_s(request, ranking, now)):
            return Decision(request, "hold", "held", hold_until=min(now + hold_s, ends_at))
        if best.blocked and (wait_s := _hopeless_wait_s(request, options, now)):
            return Decision(request, "overloaded", "no_quota", retry_after_s=wait_s)

        must_go = now >= ends_at and self._is_turn_of_overdue(best)
        may_queue = may_wait and budget.may_queue and not must_go
        if best.blocked or (may_queue and _should_queue(request, ranking, now)):
            if not has_place or (crowded and not request.late and _is_late(request, options, now)):
                return _overloaded(request, options)
            # It has no slack, so its place in line is its time of arrival.
            return Decision(request, "hold", "queued", hold_until=request.arrived_at)

        if not best.fits and best.endpoint.queue_length(now) >= settings.max_queue:
            return _overloaded(request, options)
        return None

    def add(self, hold: Decision, ranking: Ranking, settings: Settings, now: float) -> None:
        request, budget, options = hold.request, hold.request.budget, ranking.options
        backlog = self._backlogs[request.model]
        if not request.was_held and backlog.size >= settings.max_queue:
            self._displace(backlog.by_team[backlog.longest(settings)], now)
        request.was_held = True
        request.late = hold.reason == "queued" and _is_late(request, options, now)
        request.overdue = now >= overdue_at(request, settings)
        if request.overdue and self._overdue_credit >= 1:
            for option in options:
                if option.candidate.verdict == "no_quota":
                    option.endpoint.quota.reserve_for(request, now)
        endpoints = _usable_endpoints(request, ranking)
        team = request.team if request.over_share else None
        lane = (endpoints, team, budget.class_name, budget.on_miss, hold.reason, request.late)
        needs_room = any(
            it.forecast.queue_s or it.candidate.verdict in ("full", "over_share") for it in options
        )
        self.push(request, lane, hold.hold_until, needs_room, now)

    def note_admission(self, overdue: bool) -> None:
        credit = self._overdue_credit + tuning.OVERDUE_ADMISSION_SHARE
        self._overdue_credit = 0.0 if overdue else min(credit, 1.0)

    def push(
        self, request: Request, key: Hashable, until: float, needs_room: bool, now: float
    ) -> None:
        """The request should leave by `until`. A time in the past only sets its place in line."""
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(request.backends))
        ticket = next(self._tickets)
        backlog = self._backlogs[request.model]
        backlog.by_team.setdefault(request.team, {})[request] = None
        backlog.size += 1
        self._places[request] = (key, ticket, backlog)
        heappush(lane.entries, (until, ticket, request))
        lane.size += 1
        lane.needs_room = needs_room
        due_at = now + tuning.MAX_RECHECK_S
        if until > now:
            recheck_s = max((until - now) / tuning.RECHECKS_PER_HOLD, tuning.MIN_RECHECK_S)
            # The lane's head may be another request, whose slack runs out sooner.
            due_at = min(due_at, now + recheck_s, max(lane.entries[0][0], now))
        lane.due_at = min(lane.due_at, due_at)
        self.due_at = min(self.due_at, due_at)

    def discard(self, request: Request) -> None:
        if request not in self._places:
            self._displaced.pop(request, None)
            return
        key, _, backlog = self._places.pop(request)
        backlog.size -= 1
        del backlog.by_team[request.team][request]
        if not backlog.by_team[request.team]:
            del backlog.by_team[request.team]
        lane = self._lanes[key]
        lane.size -= 1
        if not lane.size:
            del self._lanes[key]
            self._update_due_at()
        elif len(lane.entries) > 2 * lane.size + 16:
            lane.entries = [entry for entry in lane.entries if self._is_live(entry)]
            heapify(lane.entries)

    def wake(self, backend: str, now: float) -> None:
        """An attempt has ended there, so its lanes that need room are due now."""
        for lane in self._lanes.values():
            if lane.needs_room and backend in lane.backends:
                lane.due_at = self.due_at = min(now, self.due_at)

    def pop_due(self, now: float, turn_of: Callable[[Request, float], float]) -> Iterator[Request]:
        """Take requests out in turn. A lane stops once one of its requests has been put back.

        `turn_of` orders the teams: the lowest goes first.
        """
        while self._displaced:
            yield self._displaced.popitem()[0]
        lanes = [lane for lane in self._lanes.values() if lane.due_at <= now]
        lanes.sort(key=lambda lane: (turn_of(lane.entries[0][2], now), self._precedence(lane)))
        over_share_lanes: Counter[str] = Counter()
        for lane in lanes:
            until, _, head = lane.entries[0]
            over_share_lanes[head.model] += head.over_share
            must_leave = head.arrived_at < until < now + tuning.MAX_RECHECK_S
            if over_share_lanes[head.model] > tuning.MAX_OVER_SHARE_LANES and not must_leave:
                lane.due_at = now + tuning.MAX_RECHECK_S
                continue
            lane.due_at = inf
            while lane.size and lane.due_at == inf:
                entry = heappop(lane.entries)
                if self._is_live(entry):
                    self.discard(entry[2])
                    yield entry[2]
        self._update_due_at()

    def _displace(self, requests: dict[Request, None], now: float) -> None:
        newest = max(reversed(requests), key=attrgetter("arrived_at"))
        self.discard(newest)
        # As a newcomer it finds no place, so it spills or is refused.
        newest.was_held = False
        self._displaced[newest] = None
        self.due_at = now

    def _precedence(self, lane: _Lane) -> tuple[bool, bool, float]:
        """Overdue requests if it is their turn, then those that can be in time, then the late."""
        until, _, request = lane.entries[0]
        return not (self._overdue_credit >= 1 and request.overdue), request.late, until

    def _is_turn_of_overdue(self, option: Option) -> bool:
        """They go at once if most load is external, as there are then no admissions to share."""
        batch = option.endpoint.batch
        mostly_external = batch.external > (1 - tuning.OVERDUE_ADMISSION_SHARE) * batch.sequences
        return self._overdue_credit >= 1 or not batch.own or mostly_external

    def _is_live(self, entry: _Entry) -> bool:
        _, ticket, request = entry
        return request in self._places and self._places[request][1] == ticket

    def _update_due_at(self) -> None:
        if not self._displaced:
            self.due_at = min((lane.due_at for lane in self._lanes.values()), default=inf)


def overdue_at(request: Request, settings: Settings) -> float:
    """From then on the request is not held to save money, and is protected from starvation."""
    longest_s = max(request.budget.longest_s, tuning.OVERDUE_AFTER_S)
    return request.arrived_at + (settings.max_hold_s or longest_s)


def _usable_endpoints(request: Request, ranking: Ranking) -> Hashable:
    if not ranking.is_shortlist:
        return frozenset(option.endpoint for option in ranking.options)
    # A shortlist is random, so the lane is keyed by what decides which endpoints are usable.
    specs, constraints = (option.endpoint.spec for option in ranking.options), request.constraints
    prices_and_contexts = frozenset((spec.price, spec.context_tokens) for spec in specs)
    ruled_out = frozenset([*request.ruled_out, *request.ruled_out_endpoints])
    return request.model, prices_and_contexts, ruled_out, constraints.only, constraints.ignore


def _hold_s(request: Request, ranking: Ranking, now: float) -> float:
    """How long the request can wait for a better score than the best one, or 0."""
    options, best = ranking.options, ranking.options[0]
    if best.blocked:
        return 0.0
    if best.forecast.queue_s or any(_may_improve(request, it, best, now) for it in options):
        slack_s = _slack_s(request, options, now)
        return slack_s if slack_s >= tuning.MIN_HOLD_S else 0.0
    wait_s = ranking.cheaper_back_at - now
    if wait_s > tuning.MAX_WAIT_FOR_RETURN_S:
        return 0.0
    return wait_s if wait_s < tuning.RETURN_SLACK_SHARE * _slack_s(request, options, now) else 0.0


def _slack_s(request: Request, options: list[Option], now: float) -> float:
    """It also leaves time for the dearer endpoints, in case the best one fills up meanwhile."""
    best = options[0]
    scales = log(tuning.HOLD_SAFETY_FACTOR * request.miss_penalty)
    waited_s = now - request.arrived_at
    least_s = inf
    for option in options:
        if option is best or option.price > best.price:
            slack_s = forecasts.slack_s(
                request, option.endpoint.speed, option.forecast, scales, now
            )
            if option is best or (slack_s + waited_s > 0 and not option.blocked):
                least_s = min(least_s, slack_s)
    return least_s


def _hopeless_wait_s(request: Request, options: list[Option], now: float) -> float:
    """The wait for a rate limit, if there is no other way and the caller had better be told."""
    wait_s = min(option.endpoint.quota.wait_s(request, now) for option in options)
    patience_s = max(request.budget.longest_s, tuning.MAX_QUOTA_WAIT_S)
    return wait_s if now + wait_s > request.arrived_at + patience_s else 0.0


def _may_improve(request: Request, option: Option, best: Option, now: float) -> bool:
    """Whether the option would clearly beat the best score once its present load has passed."""
    gain = best.score - option.price - option.eviction
    if gain <= tuning.WORTHWHILE_SCORE or not (option.endpoint.batch.sequences or option.blocked):
        return False
    risk = forecasts.risk_without_queue(request, option.endpoint.speed, option.forecast, now)
    return request.miss_penalty * risk < gain * (1 - tuning.HOLD_KEPT_GAIN_SHARE)


def _should_queue(request: Request, ranking: Ranking, now: float) -> bool:
    """With nowhere better to go, whether more budgets are met if the request waits."""
    best = ranking.options[0]
    speed, forecast = best.endpoint.speed, best.forecast
    if forecast.sequences <= 1:
        return False
    if best.fits:
        return best.interference > tuning.MAX_INTERFERENCE_MISSES * request.miss_penalty
    if forecast.queue_s:
        return True
    # A late request waits until a new one like it would fit. Otherwise it makes those late too.
    as_if_new = request.arrived_at
    idle_risk = forecasts.risk_when_idle(request, speed, forecast, as_if_new)
    if forecasts.risk_if_sent_at(request, speed, forecast, as_if_new) > (
        idle_risk + tuning.LATE_LOAD_RISK
    ):
        return True
    allowed = tuning.LATE_MAX_INTERFERENCE_MISSES * request.miss_penalty
    delay_s = forecast.prefill_s + tuning.LATE_HEADROOM_S
    penalty = best.endpoint.interference_with(request, delay_s, forecast.added_step_s, now, allowed)
    return penalty >= allowed


def _is_late(request: Request, options: list[Option], now: float) -> bool:
    """Whether it would miss its budget even if an endpoint made room at once."""
    return all(
        forecasts.risk_without_queue(request, it.endpoint.speed, it.forecast, now) > tuning.FIT_RISK
        for it in options
    )


def _overloaded(request: Request, options: list[Option]) -> Decision:
    residence_s = min(option.endpoint.residence_s for option in options)
    retry_after_s = min(max(residence_s, tuning.MIN_RETRY_AFTER_S), tuning.MAX_RETRY_AFTER_S)
    return Decision(request, "overloaded", "overloaded", retry_after_s=retry_after_s)
