"""Demand: count each request towards its team's share of the owned backends that could serve it."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from router.policy.fairness import needs_of
from router.policy.model.shares import Shares, Team
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Request, Settings, TeamShare


class _Ask(NamedTuple):
    team: Team
    engine_s: float


class TeamDemand:
    def __init__(self) -> None:
        # By backend.
        self.shares: defaultdict[str, Shares] = defaultdict(Shares)
        # Each request that has not been sent yet, and what it asks of each backend.
        self._waiting: dict[Request, dict[str, _Ask | None]] = {}

    def is_over_share(self, request: Request, settings: Settings, now: float) -> bool:
        """Bring the shares of the request's backends up to date."""
        is_over = False
        for backend in request.backends if request.team else ():
            shares = self.shares[backend]
            shares.settings = settings
            if shares.teams:
                shares.update(now, shares.teams.get(request.team))
                is_over |= request.team in shares.over
        return is_over

    def turn_of(self, request: Request, now: float) -> float:
        """The lowest goes first: 0 within its share, or else what it has had for its weight."""
        teams = (self.shares[backend].teams.get(request.team) for backend in request.backends)
        return sum(team.served_per_weight_s(now) for team in teams if team and team.is_over)

    def note_decision(
        self, decision: Decision, ranking: Ranking, chosen: Option | None, now: float
    ) -> None:
        request = decision.request
        if not (request.team and request.runs_model and ranking.options):
            return
        asked = self._waiting.setdefault(request, {})
        for options, share, can_spill in _owned_backends(decision, ranking, chosen):
            backend = options[0].endpoint.spec.backend
            if backend not in asked:
                asked[backend] = _ask(request, options, share, can_spill, now)
            if (ask := asked[backend]) and (not chosen or chosen.price > options[0].price):
                ask.team.denied_at = ask.team.seen_at = now
        if decision.action != "hold":
            self.stop_waiting(request)

    def stop_waiting(self, request: Request) -> None:
        for team, engine_s in filter(None, self._waiting.pop(request, {}).values()):
            team.waiting -= 1
            team.waiting_s = team.waiting_s - engine_s if team.waiting else 0.0

    def team_shares(self, now: float, only: str | None) -> list[TeamShare]:
        found = []
        for backend in self.shares if only is None else self.shares.keys() & {only}:
            shares = self.shares[backend]
            shares.update(now)
            teams = shares.teams.values()
            served_s = [team.served_s + team.peers.served_s for team in teams]
            weight, total_s = sum(team.weight for team in teams), sum(served_s) or 1.0
            found += [
                TeamShare(team.name, backend, team.weight / weight, own_s / total_s, team.is_over)
                for team, own_s in zip(teams, served_s, strict=True)
            ]
        return found


def _owned_backends(
    decision: Decision, ranking: Ranking, chosen: Option | None
) -> Iterator[tuple[list[Option], float, bool]]:
    """The owned backends that the request went to, or would rather have gone to.

    For each: its options from the cheapest, its part of the endpoints that cost the same, and
    whether the request could spill to a dearer one.
    """
    by_backend: dict[str, list[Option]] = {}
    for option in sorted(ranking.options, key=attrgetter("price")):
        if option.endpoint.spec.is_owned:
            by_backend.setdefault(option.endpoint.spec.backend, []).append(option)
    for options in by_backend.values():
        price = options[0].price
        if chosen and decision.request.constraints.overrides_price and chosen not in options:
            continue
        if (chosen and price > chosen.price) or (
            decision.reason == "held" and price > min(it.price for it in ranking.options)
        ):
            return
        alike = sum(len(others) for others in by_backend.values() if others[0].price == price)
        can_spill = bool(ranking.unscored) or any(
            it.fits and not it.blocked for it in ranking.options if it.price > options[-1].price
        )
        yield options, len(options) / alike, can_spill


def _ask(
    request: Request, options: list[Option], share: float, can_spill: bool, now: float
) -> _Ask | None:
    warmest = min(options, key=lambda option: option.forecast.uncached_tokens)
    endpoint, forecast = warmest.endpoint, warmest.forecast
    needs = needs_of(request, endpoint, forecast, can_spill)
    if can_spill and not needs:
        return None  # It would spill from an idle engine too, so no other team is in its way.
    team = endpoint.shares.team(request.team, now)
    if needs:
        team.needs = team.needs.merged(needs)
    engine_s = share * endpoint.engine_time.predict_s(request, forecast.uncached_tokens)
    team.waiting += 1
    team.waiting_s += engine_s
    team.asked_s += engine_s
    return _Ask(team, engine_s)
