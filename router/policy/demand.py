"""Demand: count each request towards its team's share of the owned backends that could serve it."""

from collections import defaultdict

from router.policy.fairness import needs_of
from router.policy.model.shares import Shares, Team
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Request, Settings, TeamShare


class TeamDemand:
    def __init__(self) -> None:
        # By backend.
        self.shares: defaultdict[str, Shares] = defaultdict(Shares)
        # Each request that has not been sent yet, and the engine time that it asks of each backend.
        self._waiting: dict[Request, list[tuple[Team, float]]] = {}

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
        least_price = min([option.price for option in ranking.options])
        if request not in self._waiting:
            self._waiting[request] = _ask(request, ranking, least_price, now)
        if not chosen or chosen.price > least_price:
            for team, _ in self._waiting[request]:
                team.denied_at = team.seen_at = now
        if decision.action != "hold":
            self.stop_waiting(request)

    def stop_waiting(self, request: Request) -> None:
        for team, engine_s in self._waiting.pop(request, ()):
            team.waiting -= 1
            team.waiting_s = team.waiting_s - engine_s if team.waiting else 0.0
            team.asked_s += engine_s

    def team_shares(self, now: float) -> list[TeamShare]:
        found = []
        for backend, shares in self.shares.items():
            shares.update(now)
            teams = shares.teams.values()
            served_s = [team.served_s + team.peers.served_s for team in teams]
            weight, total_s = sum(team.weight for team in teams), sum(served_s) or 1.0
            found += [
                TeamShare(team.name, backend, team.weight / weight, own_s / total_s, team.is_over)
                for team, own_s in zip(teams, served_s, strict=True)
            ]
        return found


def _ask(
    request: Request, ranking: Ranking, least_price: float, now: float
) -> list[tuple[Team, float]]:
    """Spread the request over the cheapest owned backends, by their numbers of endpoints."""
    by_backend: dict[str, list[Option]] = {}
    can_spill, endpoints = bool(ranking.unscored), 0
    for option in ranking.options:
        if option.price > least_price:
            can_spill |= option.fits and not option.blocked
        elif option.endpoint.spec.is_owned:
            by_backend.setdefault(option.endpoint.spec.backend, []).append(option)
            endpoints += 1
    asked = []
    for options in by_backend.values():
        warmest = min(options, key=lambda option: option.forecast.uncached_tokens)
        endpoint, forecast = warmest.endpoint, warmest.forecast
        needs = needs_of(request, endpoint, forecast, can_spill)
        if can_spill and not needs:
            continue  # It would spill from an idle engine too, so no other team is in its way.
        team = endpoint.shares.team(request.team, now)
        if needs:
            team.needs = team.needs.merged(needs)
        engine_s = endpoint.engine_time.predict_s(request, forecast.uncached_tokens)
        engine_s *= len(options) / endpoints
        team.waiting += 1
        team.waiting_s += engine_s
        asked.append((team, engine_s))
    return asked
