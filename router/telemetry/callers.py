"""Running totals for each team and key. One that has sent nothing has none.

There can be thousands, too many for `History` to copy each second. So each keeps its own count of
the last few minutes, from which results are taken off as they age.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from time import monotonic
from typing import get_args

from router.config.schema import Config
from router.record import RequestRecord, Result

# The `team` of every request where no keys are set. Prometheus would drop an empty label.
NO_TEAM = "none"
# `refused` is a request that was turned away before it had a model and a budget.
_NO_RESULTS = dict.fromkeys((*get_args(Result), "refused"), 0)
# `refused_at_limit` is the part of `refused` that was sound, but met a limit or a shutdown.
_NO_RECENT_RESULTS = _NO_RESULTS | {"refused_at_limit": 0}
# Results age in steps of this long.
_SLOT_S = 10
# A team that is idle for this long leaves /metrics, where each costs eight series.
_IN_USE_S = 3600


@dataclass(slots=True, eq=False)
class CallerCounters:
    """One team or one key."""

    results: dict[str, int] = field(default_factory=_NO_RESULTS.copy)
    recent_results: dict[str, int] = field(default_factory=_NO_RECENT_RESULTS.copy)
    cost_usd: float = 0.0
    owned_usd: float = 0.0
    busy_s: float = 0.0
    used_at: float = 0.0

    @property
    def recent_requests(self) -> int:
        return sum(self.recent_results[result] for result in _NO_RESULTS)


_Slot = defaultdict[tuple[CallerCounters, str], int]


class Callers:
    def __init__(self) -> None:
        # As of the last call to `age`, which spares each request a reading of the clock.
        self._now = monotonic()
        self.teams: defaultdict[str, CallerCounters] = defaultdict(CallerCounters)
        self.keys: defaultdict[str, CallerCounters] = defaultdict(CallerCounters)
        # The results that are being counted, and earlier ones with the time that their slot closed.
        self._slot: _Slot = defaultdict(int)
        self._closed: deque[tuple[float, _Slot]] = deque()

    def request_ended(self, record: RequestRecord) -> None:
        for caller in (self.teams[record.team or NO_TEAM], self.keys[record.key]):
            self._count(caller, record.result)
            caller.cost_usd += record.cost_usd
            for attempt in record.attempts:
                caller.owned_usd += attempt.owned_usd
                caller.busy_s += attempt.busy_s

    def request_refused(self, team: str, key: str, at_limit: bool = False) -> None:
        for caller in (self.teams[team or NO_TEAM], self.keys[key]):
            self._count(caller, "refused")
            if at_limit:
                self._count_recent(caller, "refused_at_limit")

    def age(self, now: float, window_s: float) -> None:
        """Take what is older than the window out of `recent_results`."""
        self._now = now
        if not self._closed or now - self._closed[-1][0] >= _SLOT_S:
            self._closed.append((now, self._slot))
            self._slot = defaultdict(int)
        while now - self._closed[0][0] > window_s:
            for (caller, result), count in self._closed.popleft()[1].items():
                caller.recent_results[result] -= count

    def teams_in_use(self) -> dict[str, CallerCounters]:
        return {name: it for name, it in self.teams.items() if self._now - it.used_at < _IN_USE_S}

    def forget_removed(self, config: Config) -> None:
        teams = {*config.teams, *config.team_weights} if config.keys else {NO_TEAM}
        for name in self.teams.keys() - teams:
            del self.teams[name]
        for name in self.keys.keys() - config.keys.keys():
            del self.keys[name]

    def _count(self, caller: CallerCounters, result: str) -> None:
        caller.used_at = self._now
        caller.results[result] += 1
        self._count_recent(caller, result)

    def _count_recent(self, caller: CallerCounters, result: str) -> None:
        caller.recent_results[result] += 1
        self._slot[caller, result] += 1
