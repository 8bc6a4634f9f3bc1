"""What a plan recommends, in a few sentences."""

from collections.abc import Sequence

from router.lab.plan.own_fleet import OwnFleet
from router.lab.plan.planner import FleetPlan
from router.lab.plan.today import Resized
from router.lab.report import Conclusion, percent, usd


def verdict_on_plan(plan: FleetPlan, own: OwnFleet | None, around: Sequence[Resized]) -> Conclusion:
    sentences = [*_of_today(around, plan.target), _of_winner(plan, around[0] if around else None)]
    if own and own.caveat:
        sentences.append(own.caveat)
    text = f"In simulation, {sentences[0][0].lower()}{' '.join(sentences)[1:]}"
    on_target = around[0].meets_target if around else plan.fleets[0].meets_target
    return Conclusion(text, "good" if on_target else "bad")


def _of_winner(plan: FleetPlan, today: Resized | None) -> str:
    winner, target = plan.fleets[0], f"{100 * plan.target:g}%"
    if not winner.meets_target:
        return (
            f"No fleet that was searched meets {target} of these budgets. The closest, "
            f"{winner.name}, meets {percent(winner.met_share, plan.target)}."
        )
    needing = " with no purchase" if "bought" not in plan.listed.pay else ""
    if today and today.meets_target and winner.monthly_usd > today.monthly_usd - 1:
        return f"No other fleet that was searched is cheaper{needing}."
    bought = ", bought" if winner.needs_purchase else ""
    return (
        f"The cheapest fleet that meets {target} of budgets{needing} is {winner.name}{bought}, "
        f"at {usd(winner.monthly_usd)} a month."
    )


def _of_today(around: Sequence[Resized], target: float) -> list[str]:
    if not around:
        return []
    today, *resized = around
    state = f"Today's fleet costs {usd(today.monthly_usd)} a month and meets "
    state += f"{percent(today.met_share, target)} of budgets"
    state += "." if today.meets_target else f", short of {100 * target:g}%."
    if not resized:
        return [state]
    passing = [fleet for fleet in resized if fleet.meets_target]
    best = min(passing, key=lambda fleet: fleet.monthly_usd, default=None)
    if today.meets_target:
        if best is None or best.monthly_usd >= today.monthly_usd:
            return [state, "Neither a replica more nor one fewer meets the target for less."]
        saved = usd(today.monthly_usd - best.monthly_usd)
        return [state, f"With {best.label} it would meet the target for {saved} a month less."]
    if best is None:
        return [state, "One replica more is not enough."]
    cost = usd(best.monthly_usd)
    return [state, f"With {best.label} it would meet the target, for {cost} a month."]
