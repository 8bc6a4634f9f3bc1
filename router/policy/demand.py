"""Demand: count each request towards its team's share of the backends that it would like."""

from collections import Counter, defaultdict

from router.policy.fairness import needs_of
from router.policy.model.shares import Shares, Team
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Request, Settings, TeamShare


class Demand:
    def __init__(self) -> None:
        # By backend.
        self.shares: defaultdict[str, Shares] = defaultdict(Shares)
        # Each request that has not been sent yet, and the engine time that it asks of each backend.
        self._waiting: dict[Request, list[tuple[Team, float]]] = {}

    def is_over_share(self, request: Request, settings: Settings, now: float) -> bool:
        is_over = False
        for backend in request.backends if request.team else ():
            shares = self.shares[backend]
            shares.weights = settings.team_weights
            if shares.teams:
                shares.update(now, shares.teams.get(request.team))
                is_over |= request.team in shares.over
        return is_over

    def turn_of(self, request: Request) -> float:
        """0 for a team within its share. For another, what it has had for its weight."""
        if not request.over_share:
            return 0.0
        return sum(team.served_per_weight_s for team, _ in self._waiting.get(request, ()))

    def note_decision(
        self, decision: Decision, ranking: Ranking, chosen: Option | None, now: float
    ) -> None:
        request, options = decision.request, ranking.options
        if not (request.team and request.runs_model and options):
            return
        if request not in self._waiting:
            self._waiting[request] = self._ask(request, ranking, now)
        was_served = chosen and chosen.endpoint.spec.is_owned and chosen.price <= _least(options)
        for team, _ in self._waiting[request]:
            team.seen_at = now
            if not was_served:
                team.denied_at = now
        if decision.action != "hold":
            self.stop_waiting(request)

    def stop_waiting(self, request: Request) -> None:
        for team, engine_s in self._waiting.pop(request, ()):
            # Rounding errors must not leave a team waiting for ever.
            team.waiting_s = team.waiting_s - engine_s if team.waiting_s > 1.001 * engine_s else 0.0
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

    def _ask(self, request: Request, ranking: Ranking, now: float) -> list[tuple[Team, float]]:
        """Spread the request over the cheapest owned backends, by their numbers of endpoints."""
        options = ranking.options
        price = _least(options)
        can_spill = bool(ranking.unscored) or any(
            it.price > price and it.fits and not it.blocked for it in options
        )
        owned = [it for it in options if it.price <= price and it.endpoint.spec.is_owned]
        by_cache = sorted(owned, key=lambda option: option.forecast.cache.cached_tokens)
        warmest = {option.endpoint.spec.backend: option for option in by_cache}
        asked = []
        for backend, endpoints in Counter(it.endpoint.spec.backend for it in owned).items():
            endpoint, forecast = warmest[backend].endpoint, warmest[backend].forecast
            needs = needs_of(request, endpoint, forecast, can_spill)
            # It would spill from an idle engine too, so no other team is in its way.
            if not needs and options[0].price > price:
                continue
            team = endpoint.shares.team(request.team, now)
            if needs:
                team.needs = team.needs.merged(needs)
            engine_s = endpoint.engine_time.predict_s(request, forecast.uncached_tokens)
            engine_s *= endpoints / len(owned)
            team.waiting_s += engine_s
            asked.append((team, engine_s))
        return asked


def _least(options: list[Option]) -> float:
    return min(option.price for option in options)
