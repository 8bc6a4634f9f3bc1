"""The fleet that a config has today, and that fleet with one replica more and one fewer.

These are run whatever the search considers, and in one pool: replicas do not divide into cells.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from router.lab.plan.costs import DAYS_A_MONTH
from router.lab.plan.demand import Demand
from router.lab.plan.offers import Shortlist
from router.lab.plan.own_fleet import OwnFleet
from router.lab.plan.planner import fleet_name
from router.lab.plan.trials import Trials


@dataclass(frozen=True, slots=True)
class Resized:
    # The backend that gains or loses a replica. `None` in today's fleet.
    backend: str | None
    change: int
    name: str
    monthly_usd: float
    hardware_usd: float
    metered_usd: float
    met_share: float
    meets_target: bool

    @property
    def label(self) -> str:
        if self.backend is None:
            return "today"
        return f"one {'more' if self.change > 0 else 'fewer'} {self.backend}"


def around_today(
    own: OwnFleet, demand: Demand, target: float, seed: int, on_run: Callable[[str], None]
) -> list[Resized]:
    """Today's fleet comes first."""
    options = {backend.name: backend.option for backend in own.backends}
    offers = Shortlist(None, options, {}).offers(demand.hours_a_day)
    trials = Trials(demand, seed, settings=own.model.config.routing.settings())
    busy_hours = demand.hours_a_day * DAYS_A_MONTH
    fleets = []
    for backend, change in _changes(own):
        counts = {it.name: it.replicas + change * (it.name == backend) for it in own.backends}
        mix = tuple(sorted((name, count) for name, count in counts.items() if count))
        name = fleet_name(mix, offers, demand) or "no backend"
        on_run(name)
        met_share = metered_usd = 0.0
        if mix:
            trial = trials.run(mix, offers, demand.whole)
            met_share = trial.met_share
            metered_usd = trial.metered_usd(offers) * demand.requests_a_month
        hardware_usd = busy_hours * sum(it.price.hourly * counts[it.name] for it in own.backends)
        monthly_usd, passes = hardware_usd + metered_usd, met_share >= target - 1e-9
        fleets.append(
            Resized(
                backend, change, name, monthly_usd, hardware_usd, metered_usd, met_share, passes
            )
        )
    return fleets


def _changes(own: OwnFleet) -> Iterator[tuple[str | None, int]]:
    yield None, 0
    for backend in own.backends:
        if not backend.option.per_token:
            yield backend.name, 1
            yield backend.name, -1
