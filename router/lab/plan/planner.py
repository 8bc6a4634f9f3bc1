"""A whole plan: the fleets worth having, the break-evens, and how firm the answer is."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from math import exp

from router.lab.errors import LabError
from router.lab.plan.break_even import BreakEven, QuotaLimit, break_evens, quota_limits
from router.lab.plan.costs import AS_YOU_GO, DAYS_A_MONTH, NO_PURCHASE
from router.lab.plan.demand import Demand
from router.lab.plan.offers import Offers, Shortlist
from router.lab.plan.search import FleetQuote, Search
from router.lab.plan.sensitivity import WhatIf, what_ifs
from router.lab.plan.trials import Mix, Trials
from router.policy.types import Settings

_MOST_MIXED_FLEETS = 6


@dataclass(frozen=True, slots=True)
class Member:
    option: str
    replicas: int
    pay: str
    share: float


@dataclass(frozen=True, slots=True)
class PlannedFleet:
    name: str
    members: list[Member]
    # The chip, if this is the best fleet that has no other.
    pure: str | None
    monthly_usd: float
    hardware_usd: float
    metered_usd: float
    met_share: float
    meets_target: bool
    # False if it was run on the sample alone.
    confirmed: bool
    # Of the hardware, in the busy hours.
    utilisation: float | None
    usd_per_million_tokens: float | None
    tokens_per_kwh: float | None
    needs_purchase: bool


@dataclass(frozen=True, slots=True)
class FleetPlan:
    listed: Shortlist
    offers: Offers
    demand: Demand
    target: float
    # Those that meet the target by cost, with any purchase that ranks last after them, then the
    # rest. The first is the recommendation.
    fleets: list[PlannedFleet]
    # The cheapest with nothing bought or committed to, if the recommendation has either.
    uncommitted: PlannedFleet | None
    tried: list[FleetQuote]
    break_evens: list[BreakEven]
    quotas: list[QuotaLimit]
    what_ifs: list[WhatIf]
    runs: int


def make_plan(
    listed: Shortlist,
    demand: Demand,
    target: float,
    seed: int = 0,
    on_progress: Callable[[float, str], None] = lambda share, status: None,
    settings: Settings | None = None,
) -> FleetPlan:
    everything = listed.offers(demand.hours_a_day)
    simulated = 0

    def progress(requests: int, mix: Mix) -> None:
        nonlocal simulated
        simulated += requests
        # How many runs it will take is not known. This is about 80% at the usual number.
        usual = 3 * len(demand.whole) + 30 * len(demand.sample)
        on_progress(1 - exp(-1.6 * simulated / usual), fleet_name(mix, everything, demand))

    trials = Trials(demand, seed, progress, settings)
    unbought = replace(listed, pay=NO_PURCHASE)
    if not (listed.purchases_last and unbought.offers(demand.hours_a_day)):
        return _rank(listed, trials, target)
    plan = _rank(unbought, trials, target)
    if not plan.fleets[0].meets_target and everything.keys() - plan.offers.keys():
        # An option that can only be bought may meet the target where no other does.
        return _rank(listed, trials, target)
    fleets = plan.fleets
    if purchase := _cheaper_purchase(everything, trials, plan):
        fleets = sorted([*fleets, purchase], key=lambda fleet: not fleet.meets_target)
    offers = {**everything, **plan.offers}
    return replace(
        plan,
        offers=offers,
        fleets=fleets,
        break_evens=break_evens(offers, demand),
        runs=trials.runs,
    )


def _rank(listed: Shortlist, trials: Trials, target: float) -> FleetPlan:
    """The plan in which cost alone ranks the fleets that meet the target."""
    demand = trials.demand
    offers = listed.offers(demand.hours_a_day)
    pure: dict[Mix, str] = {}
    tried: dict[Mix, FleetQuote] = {}
    for chip in dict.fromkeys(offer.chip for offer in offers.values()):
        search = Search({n: o for n, o in offers.items() if o.chip == chip}, trials, target)
        if best := search.cheapest(quick=True):
            pure[best.mix] = chip
        tried |= search.quotes
    search = Search(offers, trials, target)
    for mix in tried:
        search.quote(mix)
    winner = search.cheapest()
    if winner is None:
        raise LabError(
            f"This traffic is planned as {demand.cells} cells, and no option has a replica for "
            "each. Raise max_replicas, or add another option."
        )
    chips = {offers[name].chip for name, _ in winner.mix}
    if len(chips) == 1:
        # The full search can do better than that chip's own quick one.
        pure = {mix: chip for mix, chip in pure.items() if chip not in chips}
        pure[winner.mix] = chips.pop()
    # Judged afresh, with no allowance for the sample's error.
    strict = Search(offers, trials, target, confirm=False)
    quotes = sorted(map(strict.quote, search.quotes), key=lambda quote: quote.rank)
    quotes.sort(key=lambda quote: quote.mix != winner.mix)
    shown = _worth_having(quotes, [winner.mix, *pure])
    return FleetPlan(
        listed,
        offers,
        demand,
        target,
        [_describe(quote, pure.get(quote.mix), offers, demand) for quote in shown],
        _uncommitted(listed, trials, target, quotes),
        quotes,
        break_evens(offers, demand),
        quota_limits(offers, demand),
        list(what_ifs(listed, trials, target, quotes)) if winner.passes else [],
        trials.runs,
    )


def fleet_name(mix: Mix, offers: Offers, demand: Demand) -> str:
    hardware = [f"{n * demand.cells} x {name}" for name, n in mix if not offers[name].metered]
    return " + ".join([*hardware, *(name for name, _ in mix if offers[name].metered)])


def _cheaper_purchase(offers: Offers, trials: Trials, plan: FleetPlan) -> PlannedFleet | None:
    """The cheapest fleet once buying is allowed, if it buys and costs less than the winner."""
    winner = plan.fleets[0]
    if not (winner.meets_target and any(offer.way.kind == "bought" for offer in offers.values())):
        return None
    failed = {quote.mix for quote in plan.tried if not quote.passes}
    hints = [quote.mix for quote in plan.tried if quote.passes]
    best = Search(offers, trials, plan.target, False, failed).cheapest(hints, quick=True)
    if not (best and best.passes and best.monthly_usd < winner.monthly_usd):
        return None
    fleet = _describe(best, None, offers, plan.demand)
    return fleet if fleet.needs_purchase else None


def _uncommitted(
    listed: Shortlist, trials: Trials, target: float, ranked: Sequence[FleetQuote]
) -> PlannedFleet | None:
    demand = trials.demand
    chosen = listed.offers(demand.hours_a_day)
    if all(chosen[name].way.kind in AS_YOU_GO for name, _ in ranked[0].mix):
        return None
    offers = listed.offers(demand.hours_a_day, AS_YOU_GO)
    failed = {quote.mix for quote in ranked if not quote.passes}
    hints = [q.mix for q in ranked if q.passes and all(name in offers for name, _ in q.mix)]
    best = Search(offers, trials, target, False, failed).cheapest(hints, quick=True)
    return _describe(best, None, offers, demand) if best and best.passes else None


def _worth_having(ranked: list[FleetQuote], always: Collection[Mix]) -> list[FleetQuote]:
    """Beside `always`, those that pass and are not just a cheaper fleet with more added."""
    shown: list[FleetQuote] = []
    for quote in ranked:
        counts = dict(quote.mix)
        padded = any(all(counts.get(name, 0) >= n for name, n in other.mix) for other in shown)
        if quote.mix in always or (quote.passes and not padded and len(shown) < _MOST_MIXED_FLEETS):
            shown.append(quote)
    return shown


def _describe(quote: FleetQuote, pure: str | None, offers: Offers, demand: Demand) -> PlannedFleet:
    served = quote.trial.served
    members = [
        Member(
            name,
            1 if offers[name].metered else count * demand.cells,
            offers[name].way.label,
            served[name].share,
        )
        for name, count in sorted(quote.mix, key=lambda member: offers[member[0]].metered)
    ]
    hardware = [member for member in members if not offers[member.option].metered]
    utilisation = tokens_per_kwh = None
    if hardware:
        busy_s = sum(served[member.option].engine_s for member in hardware)
        utilisation = min(demand.rate * busy_s / sum(m.replicas for m in hardware), 1.0)
        watts = [m.replicas * w.value for m in hardware if (w := offers[m.option].option.watts)]
        if len(watts) == len(hardware):
            kwh = sum(watts) / 1000 * demand.hours_a_day * DAYS_A_MONTH
            tokens = sum(served[member.option].tokens for member in hardware)
            tokens_per_kwh = tokens * demand.requests_a_month / kwh
    millions = sum(part.tokens for part in served.values()) * demand.requests_a_month / 1e6
    return PlannedFleet(
        fleet_name(quote.mix, offers, demand),
        members,
        pure,
        quote.monthly_usd,
        quote.hardware_usd,
        quote.metered_usd,
        quote.trial.met_share,
        quote.passes,
        quote.trial.whole,
        utilisation,
        quote.monthly_usd / millions if millions else None,
        tokens_per_kwh,
        any(offers[name].way.kind == "bought" for name, _ in quote.mix),
    )
