"""The plots of a plan's report."""

from math import ceil
from typing import TYPE_CHECKING

from router.lab.met_axis import height, stretch_near_all
from router.lab.plan.break_even import request_usd
from router.lab.plan.costs import ways_to_pay
from router.lab.plan.offers import Offer
from router.lab.plan.planner import FleetPlan
from router.lab.report import COLORS, MUTED, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOLLARS = "${x:,.0f}"


def bills(plan: FleetPlan, axes: "Axes") -> None:
    fleets = plan.fleets
    names = [
        fleet.name
        + (", bought" if fleet.needs_purchase else "")
        + ("" if fleet.meets_target else f" ({percent(fleet.met_share)} met)")
        for fleet in fleets
    ]
    hardware = [fleet.hardware_usd for fleet in fleets]
    tokens = [fleet.metered_usd for fleet in fleets]
    for bars in (
        axes.barh(names, hardware, color=COLORS[0], label="hardware"),
        axes.barh(names, tokens, left=hardware, color=COLORS[1], label="tokens"),
    ):
        for bar, fleet in zip(bars, fleets, strict=True):
            bar.set_alpha(1 if fleet.meets_target else 0.35)
    axes.set_xlim(0, 1.05 * max(fleet.monthly_usd for fleet in fleets) or 1)
    axes.invert_yaxis()
    axes.yaxis.grid(False)
    axes.xaxis.set_major_formatter(_DOLLARS)
    axes.locator_params("x", nbins=4)


def frontier(plan: FleetPlan, axes: "Axes") -> None:
    for passes, color, label in ((True, COLORS[0], "on target"), (False, MUTED, "short")):
        if quotes := [quote for quote in plan.tried if quote.passes == passes]:
            heights = [height(quote.trial.met_share) for quote in quotes]
            axes.scatter([q.monthly_usd for q in quotes], heights, s=22, color=color, label=label)
    best = plan.fleets[0]
    point = (best.monthly_usd, height(best.met_share))
    axes.scatter(*point, s=200, color=COLORS[2], marker="*", label=best.name, zorder=3)
    axes.axhline(height(plan.target), color=MUTED, linestyle="--", lw=1)
    stretch_near_all(axes)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(_DOLLARS)
    axes.locator_params("x", nbins=5)
    axes.set_xlabel("A month")


def by_rate(plan: FleetPlan, metered: Offer, axes: "Axes") -> None:
    demand = plan.demand
    full_at = {even.option: even.full_at_rate for even in plan.break_evens}
    top = 1.5 * max(demand.rate, min(full_at.values()))
    rates = [top * step / 400 for step in range(401)]
    usd_per_rate = request_usd(metered, demand) * demand.requests_a_month / demand.rate
    limit = min([top, *(q.binds_above_rate for q in plan.quotas if q.option == metered.name)])
    axes.plot([0, limit], [0, limit * usd_per_rate], color=COLORS[0], label=metered.name)
    if limit < top:
        beyond = [limit * usd_per_rate, top * usd_per_rate]
        axes.plot([limit, top], beyond, ":", color=COLORS[0], label="over its quota")
    for (name, full), color in zip(full_at.items(), COLORS[1:], strict=False):
        monthly = [plan.offers[name].monthly_usd * max(ceil(rate / full), 1) for rate in rates]
        axes.plot(rates, monthly, color=color, label=name)
    _mark(axes, demand.rate, "Requests a second")


def by_hours(plan: FleetPlan, offer: Offer, axes: "Axes") -> None:
    for way in ways_to_pay(offer.option):
        axes.plot([0, 24], [way.monthly_usd(0), way.monthly_usd(24)], label=way.label)
    axes.set_xticks(range(0, 25, 4))
    _mark(axes, plan.demand.hours_a_day, "Busy hours a day")


def minutes(plan: FleetPlan, tokens_per_minute: int, axes: "Axes") -> None:
    # The last minute is cut short. Each run of empty minutes is drawn by its two ends.
    tokens = plan.demand.minutes
    last = max(tokens)
    numbers = sorted({n + step for n in tokens for step in (-1, 0, 1) if 0 <= n + step < last})
    axes.plot(numbers, [tokens.get(number, 0) for number in numbers], label="all of the traffic")
    axes.axhline(tokens_per_minute, color=COLORS[3], linestyle="--", label="quota")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("Minute")
    axes.set_ylabel("Tokens a minute")


def _mark(axes: "Axes", level: float, label: str) -> None:
    axes.axvline(level, color=MUTED, linestyle="--", lw=1, label="this traffic")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(_DOLLARS)
    axes.set_xlabel(label)
    axes.set_ylabel("A month")
