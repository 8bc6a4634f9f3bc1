"""How much of one backend's engine time each team asks for and gets, and who is over its share.

Amounts are in seconds of engine time, and fade. So an engine's worth of load comes to
DEMAND_WINDOW_S of demand, and to USE_WINDOW_S of use.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from math import exp, inf
from operator import attrgetter
from typing import NamedTuple

import msgspec

from router.policy import tuning
from router.policy.types import HealthView, Settings

# JSON has no infinity.
_NO_LIMIT_S = 1e9


class Needs(NamedTuple):
    """What an engine must have to spare for a team's next request to meet its budget."""

    # The longest wait behind other prefills, and the slowest TPOT.
    wait_s: float = _NO_LIMIT_S
    tpot_s: float = _NO_LIMIT_S
    kv_tokens: float = 0.0
    # Whether a dearer backend could take the request instead.
    can_spill: bool = True

    def merged(self, other: "Needs") -> "Needs":
        return Needs(
            min(self.wait_s, other.wait_s),
            min(self.tpot_s, other.tpot_s),
            max(self.kv_tokens, other.kv_tokens),
            self.can_spill and other.can_spill,
        )


class TeamReport(msgspec.Struct, array_like=True):
    """One replica's part of a team, as it tells the others."""

    demand_s: float = 0.0
    served_s: float = 0.0
    wants_more: bool = False
    needs: Needs = Needs()


@dataclass(slots=True, eq=False)
class Team:
    name: str
    weight: float
    updated_at: float
    seen_at: float = -inf
    # Its requests that are waiting in the gateway, and their engine time, which does not fade.
    waiting: int = 0
    waiting_s: float = 0.0
    # The engine time that all its requests asked for, and how much they got.
    asked_s: float = 0.0
    served_s: float = 0.0
    # Added to that, so that a team that goes over its share starts level with the others.
    levelling_s: float = 0.0
    # Its demand a moment ago and, as a flood begins, the demand that its rise is heading for.
    lagging_s: float = 0.0
    rising_s: float = 0.0
    # Its answers that have ended, and their tokens. They fade as use does.
    answers: float = 0.0
    answer_tokens: float = 0.0
    # When one of its requests last had to wait or to spill.
    denied_at: float = -inf
    # Of its requests in this period of TEAM_MEMORY_S / 2, and in the one before.
    needs: Needs = field(default=Needs())
    earlier_needs: Needs = field(default=Needs())
    # The sum over the other replicas.
    peers: TeamReport = field(default_factory=TeamReport)
    is_over: bool = False

    def fade(self, now: float) -> None:
        if now > self.updated_at:
            self.asked_s *= exp((self.updated_at - now) / tuning.DEMAND_WINDOW_S)
            kept = exp((self.updated_at - now) / tuning.USE_WINDOW_S)
            self.served_s *= kept
            self.levelling_s *= kept
            self.answers *= kept
            self.answer_tokens *= kept
            self.updated_at = now

    @property
    def own_demand_s(self) -> float:
        return max(self.waiting_s, self.asked_s)

    @property
    def demand_s(self) -> float:
        return max(self.own_demand_s + self.peers.demand_s, self.rising_s)

    def served_per_weight_s(self, now: float) -> float:
        self.fade(now)
        return (self.served_s + self.levelling_s + self.peers.served_s) / self.weight

    def level(self, per_weight_s: float, weight: float, now: float) -> None:
        """From now it has this weight, and counts as having had this much for each unit of it."""
        self.weight = weight
        self.levelling_s += weight * (per_weight_s - self.served_per_weight_s(now))

    def was_denied(self, now: float) -> bool:
        return now < self.denied_at + tuning.DENIED_FOR_S


class Shares:
    def __init__(self) -> None:
        # Of the backend's endpoints, by name.
        self.healths: dict[str, HealthView] = {}
        self.settings = Settings()
        # Those that have asked within TEAM_MEMORY_S.
        self.teams: dict[str, Team] = {}
        # `update` sets the rest. The names of the teams that are over their share:
        self.over: frozenset[str] = frozenset()
        # The two of those that have had least and want more. One may be the team that asks.
        self.next_in_turn: list[Team] = []
        # What the other teams need, or `None` if there are none, and their part of the capacity.
        self.needs: Needs | None = None
        self.within_load = 0.0
        self.is_flooded = False
        # For each unit of weight: what a team can count on, and the demand that is over its share.
        self.assured_s = 0.0
        self._fair_s = inf
        self._update_at = self._rotate_at = self._lagging_at = -inf
        # The teams in the other replicas' reports.
        self._reported: set[str] = set()

    def team(self, name: str, now: float) -> Team:
        """The team, which is about to ask for more."""
        if not (team := self.teams.get(name)):
            team = self.teams[name] = Team(name, self.settings.weight(name), now)
            if len(self.teams) <= tuning.SHARE_UPDATE_TEAMS:
                self._update_at = now
        team.seen_at = now
        team.fade(now)
        return team

    def charge(self, name: str, engine_s: float, now: float) -> None:
        if team := self.teams.get(name):
            team.fade(now)
            team.served_s = max(team.served_s + engine_s, 0.0)

    def correct(self, name: str, extra_s: float, now: float) -> None:
        """A request took this much more than was predicted."""
        if team := self.teams.get(name):
            self.charge(name, extra_s, now)
            team.asked_s = max(team.asked_s + extra_s, 0.0)

    def update(self, now: float, grown: Team | None = None) -> None:
        """Work out who is over its share: now and then, and at once if `grown` may have become so.

        A share is a weighted max-min share of the capacity. Tight budgets keep an engine from
        reaching that, so a busy one's share is also no more than the weight's part of all demand.
        """
        has_grown = grown and not grown.is_over and self._exceeds_share(grown)
        if now < self._update_at and not has_grown:
            return
        self._forget(now)
        teams = self.teams.values()
        self._update_at = now + tuning.SHARE_UPDATE_S * (1 + len(teams) / tuning.SHARE_UPDATE_TEAMS)
        for team in teams:
            team.fade(now)
            if (weight := self.settings.weight(team.name)) != team.weight:
                team.level(team.served_per_weight_s(now), weight, now)
        weight = sum(team.weight for team in teams) or 1.0
        engines = sum(health.limit(now) != 0 for health in self.healths.values())
        capacity_s = tuning.DEMAND_WINDOW_S * max(engines, 1)
        self._watch_for_flood(capacity_s, now)
        demand_s = sum(team.demand_s for team in teams)
        self.is_flooded = demand_s > tuning.FLOOD_FACTOR * capacity_s
        if len(teams) > 1:
            wanted_s = max(demand_s, tuning.ASSURED_SHARE * capacity_s)
            self._fair_s = min(wanted_s / weight, _max_min_s(teams, capacity_s))
        elif self.is_flooded and len(self.settings.team_weights) > 1:
            self._fair_s = capacity_s / weight  # It is alone, but another team may come.
        else:
            self._fair_s = inf

        over = [team for team in teams if self._exceeds_share(team)]
        self.within_load = (demand_s - sum(team.demand_s for team in over)) / capacity_s
        over_weight = sum(team.weight for team in over) or 1.0
        share = max(1 / weight, (tuning.ASSURED_LOAD_SHARE - self.within_load) / over_weight)
        self.assured_s = tuning.ASSURED_SHARE * share * tuning.USE_WINDOW_S * max(engines, 1)
        self._mark_over(over, now)
        self._forgive(over, now)
        wanting = (team for team in over if team.was_denied(now) or team.peers.wants_more)
        self.next_in_turn = nsmallest(2, wanting, key=lambda team: team.served_per_weight_s(now))
        within = [team for team in teams if not team.is_over] if over else []
        self.needs = _all_needs(within) if within else None

    def export(self, now: float) -> dict[str, TeamReport]:
        """This replica's part of its busiest teams."""
        self.update(now)
        own = (it for it in self.teams.values() if now < it.seen_at + tuning.TEAM_MEMORY_S)
        reports = {}
        for team in nlargest(tuning.MAX_REPORTED_TEAMS, own, key=attrgetter("demand_s")):
            team.fade(now)
            reports[team.name] = TeamReport(
                team.own_demand_s,
                team.served_s,
                team.was_denied(now),
                team.needs.merged(team.earlier_needs),
            )
        return reports

    def merge(self, peers: Iterable[Mapping[str, TeamReport]], now: float) -> None:
        """Replace what is known of the other replicas."""
        sums: dict[str, TeamReport] = {}
        for reports in peers:
            for name, report in reports.items():
                total = sums.setdefault(name, TeamReport())
                total.demand_s += report.demand_s
                total.served_s += report.served_s
                total.wants_more |= report.wants_more
                total.needs = total.needs.merged(report.needs)
        for name in self._reported - sums.keys():
            self.teams[name].peers = TeamReport()
        self._reported = set(sums)
        for name, total in sums.items():
            if name not in self.teams:
                self.teams[name] = Team(name, self.settings.weight(name), now)
            self.teams[name].peers = total

    def _watch_for_flood(self, capacity_s: float, now: float) -> None:
        """Demand is an average, so a flood shows sooner in how fast it is rising."""
        kept, self._lagging_at = exp((self._lagging_at - now) / tuning.FLOOD_ONSET_S), now
        teams = self.teams.values()
        for team in teams:
            demand_s = team.own_demand_s + team.peers.demand_s
            rise_s = kept * (demand_s - team.lagging_s)
            team.lagging_s = demand_s - rise_s
            team.rising_s = rise_s * tuning.DEMAND_WINDOW_S / tuning.FLOOD_ONSET_S
        total_s = sum(team.rising_s for team in teams)
        is_onset = total_s > tuning.FLOOD_FACTOR * capacity_s
        for team in teams:
            # A light team's chance arrivals are no part of the flood.
            if not is_onset or team.rising_s < total_s / len(teams) / 2:
                team.rising_s = 0.0

    def _exceeds_share(self, team: Team) -> bool:
        share_s = team.weight * self._fair_s
        used_engines = (team.served_s + team.peers.served_s) / tuning.USE_WINDOW_S
        if used_engines > share_s / tuning.DEMAND_WINDOW_S:
            return team.demand_s > share_s  # It has had more for too long for that to be a burst.
        burst_s = tuning.SHARE_BURST_S / 2 if team.is_over else tuning.SHARE_BURST_S
        return team.demand_s > share_s + burst_s

    def _mark_over(self, over: list[Team], now: float) -> None:
        names = frozenset(team.name for team in over)
        if names == self.over:
            return
        # Idleness earns no credit, and using what others left is no debt.
        least_s = min((it.served_per_weight_s(now) for it in over if it.is_over), default=0.0)
        level_s = max(least_s, self.assured_s)
        for team in over:
            if not team.is_over:
                team.level(level_s, team.weight, now)
        for team in self.teams.values():
            team.is_over = team.name in names
        self.over = names

    def _forgive(self, over: list[Team], now: float) -> None:
        """What all these teams had beyond their assured part must not shut them out for long."""
        least_s = min((team.served_per_weight_s(now) for team in over), default=0.0)
        excess_s = least_s - self.assured_s * exp(tuning.MAX_SHUT_OUT_S / tuning.USE_WINDOW_S)
        for team in over if excess_s > 0 else ():
            team.levelling_s -= team.weight * excess_s

    def _forget(self, now: float) -> None:
        if now < self._rotate_at:
            return
        self._rotate_at = now + tuning.TEAM_MEMORY_S / 2
        for team in list(self.teams.values()):
            team.earlier_needs, team.needs = team.needs, Needs()
            is_idle = now > team.seen_at + tuning.TEAM_MEMORY_S and not team.waiting
            if is_idle and team.name not in self._reported:
                del self.teams[team.name]


def _max_min_s(teams: Iterable[Team], capacity_s: float) -> float:
    """The most that a unit of weight gets, if what the lighter teams leave goes to the others."""
    by_demand = sorted(teams, key=lambda team: team.demand_s / team.weight)
    weight = sum(team.weight for team in by_demand)
    for team in by_demand:
        if team.demand_s / team.weight * weight > capacity_s:
            return capacity_s / weight
        capacity_s -= team.demand_s
        weight -= team.weight
    return inf


def _all_needs(teams: Iterable[Team]) -> Needs:
    needs = [it for team in teams for it in (team.needs, team.earlier_needs, team.peers.needs)]
    waits_s, tpots_s, kv_tokens, can_spill = zip(*needs, strict=True)
    return Needs(min(waits_s), min(tpots_s), max(kv_tokens), all(can_spill))
