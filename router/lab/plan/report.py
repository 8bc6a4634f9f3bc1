"""A plan as a report."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from router.lab.plan import plots
from router.lab.plan.break_even import BreakEven, cheapest_metered
from router.lab.plan.catalogue import figures
from router.lab.plan.own_fleet import OwnFleet
from router.lab.plan.planner import FleetPlan, PlannedFleet, fleet_name
from router.lab.plan.sensitivity import SHIFT, WhatIf
from router.lab.plan.starter import starter_config
from router.lab.plan.today import Resized
from router.lab.plan.verdict import verdict_on_plan
from router.lab.report import LabReport, Plot, Stat, Table, Text, percent, usd
from router.lab.report.parts import NO_VALUE, Section
from router.lab.traffic import Traffic
from router.lab.words import joined

_THIN_MARGIN = 0.002


def build_report(
    plan: FleetPlan, traffic: Traffic, own: OwnFleet | None = None, around: Sequence[Resized] = ()
) -> LabReport:
    """`around` is today's fleet, which `own` describes, and those one replica from it."""
    demand, winner, config = plan.demand, plan.fleets[0], starter_config(plan)
    cautions = list(_cautions(plan))
    sections: list[Section] = [
        *([_today(own, around, plan.target)] if own else []),
        _fleets(plan),
        *([Text("Before you commit", "\n".join(cautions))] if cautions else []),
        Plot("A month's bill", partial(plots.bills, plan)),
        Plot(
            "Every fleet that was tried",
            partial(plots.frontier, plan),
            "A run that could no longer meet the target was stopped there.",
        ),
        *_break_evens(plan),
        *_quotas(plan),
        *_sensitivity(plan),
        Text("Starter config", config, code=True, html_only=True),
        _sources(plan),
    ]
    return LabReport(
        "plan",
        verdict_on_plan(plan, own, around),
        f"Fleets for {plan.listed.model or 'your model'}, in simulation",
        f"{traffic.source}, with {traffic.budgets}: "
        f"{_rate(demand.rate)} requests a second of {demand.input_tokens:,.0f} tokens in and "
        f"{demand.output_tokens:,.0f} out, {demand.hours_a_day:g} hours a day.",
        stats=[
            Stat("Cheapest fleet" if winner.meets_target else "Closest fleet", winner.name),
            Stat("A month", usd(winner.monthly_usd), _pay(winner) + _up_front(plan, winner)),
            Stat(
                "Budgets met",
                percent(winner.met_share, plan.target),
                f"target {100 * plan.target:g}%",
            ),
            *_uncommitted(plan),
            *_purchase(plan),
        ],
        warnings=[*traffic.warnings, *_warnings(plan)],
        sections=sections,
        data={
            "simulated": True,
            "model": plan.listed.model,
            "traffic": {
                "source": traffic.source,
                "budgets": traffic.budgets,
                "rate": demand.rate,
                "hours_a_day": demand.hours_a_day,
                "input_tokens": demand.input_tokens,
                "output_tokens": demand.output_tokens,
                "requests_a_month": demand.requests_a_month,
                "cells": demand.cells,
                "confirmed_on_requests": len(demand.whole),
                "sampled_requests": len(demand.sample),
            },
            "target": plan.target,
            "winner": winner.name if winner.meets_target else None,
            "cautions": cautions,
            "fleets": plan.fleets,
            "today": around,
            "uncommitted": plan.uncommitted,
            "break_evens": plan.break_evens,
            "quotas": plan.quotas,
            "sensitivity": [_what_if_data(what_if, plan) for what_if in plan.what_ifs],
            "config": config,
            "runs": plan.runs,
        },
    )


def _up_front(plan: FleetPlan, fleet: PlannedFleet) -> str:
    prices = [
        (member.replicas, bought.price)
        for member in fleet.members
        if member.pay == "bought" and (bought := plan.offers[member.option].option.bought)
    ]
    if not prices:
        return ""
    guessed = " (a guess)" if any(price.basis == "guessed" for _, price in prices) else ""
    return f"; {usd(sum(replicas * price.value for replicas, price in prices))} up front{guessed}"


def _uncommitted(plan: FleetPlan) -> Iterator[Stat]:
    if fleet := plan.uncommitted:
        monthly = ("" if fleet.confirmed else "~") + usd(fleet.monthly_usd)
        yield Stat("With no commitment", monthly, f"{fleet.name}, {_pay(fleet)}")


def _purchase(plan: FleetPlan) -> Iterator[Stat]:
    if "bought" in plan.listed.pay:
        return
    for fleet in plan.fleets:
        if fleet.needs_purchase:
            monthly = ("" if fleet.confirmed else "~") + usd(fleet.monthly_usd)
            yield Stat("If you buy", monthly, f"{fleet.name}{_up_front(plan, fleet)}")


def _today(own: OwnFleet, around: Sequence[Resized], target: float) -> Table:
    def against_today(fleet: Resized) -> str:
        extra_usd = fleet.monthly_usd - around[0].monthly_usd
        return ("+" if extra_usd > 0 else "") + usd(extra_usd) if fleet.change else NO_VALUE

    rows = [
        [
            *(fleet.label, fleet.name, usd(fleet.hardware_usd), usd(fleet.metered_usd)),
            *(usd(fleet.monthly_usd), against_today(fleet), percent(fleet.met_share, target)),
            "yes" if fleet.meets_target else "no",
        ]
        for fleet in around
    ]
    notes = [f"Speeds: {', '.join(f'{it.name} {it.speed}' for it in own.backends)}."]
    if free := [it.name for it in own.backends if it.option.max_replicas]:
        notes.append(f"The config puts no price on {joined(free)}, so one more looks free.")
    columns = ["", "Fleet", "Hardware", "Tokens", "A month", "Against today", "Budgets met"]
    title = f"Today's fleet for {own.model.name}"
    return Table(title, [*columns, "On target"], rows, " ".join(notes), highlight=[0])


def _warnings(plan: FleetPlan) -> Iterator[str]:
    if not plan.fleets[0].meets_target:
        yield (
            f"No fleet meets {100 * plan.target:g}% of these budgets. Lower --target, loosen "
            "--budgets, or allow for long prompts with --prompt-allowance-ms."
        )
    yield from plan.listed.warnings


def _cautions(plan: FleetPlan) -> Iterator[str]:
    winner = plan.fleets[0]
    if winner.meets_target and winner.met_share < min(plan.target + _THIN_MARGIN, 1):
        yield (
            f"It meets the target by under {100 * _THIN_MARGIN:g} points, so a little more "
            "traffic may need a larger fleet. Try --speed 1.2, or another --seed."
        )
    for member in winner.members:
        offer = plan.offers[member.option]
        if offer.option.caution:
            yield f"{offer.name}: {offer.option.caution}"
        bought = offer.option.bought
        if offer.way.kind == "bought" and bought and bought.price.basis == "guessed":
            yield (
                f"{offer.name}: its purchase price of {usd(bought.price.value)} is a guess. "
                "Put your quote in the catalogue."
            )


def _fleets(plan: FleetPlan) -> Table:
    demand = plan.demand
    rows = [
        [
            fleet.name + (f" ({fleet.pure} only)" if fleet.pure else ""),
            _pay(fleet),
            usd(fleet.monthly_usd),
            ("" if fleet.confirmed else "~") + percent(fleet.met_share, plan.target),
            "yes" if fleet.meets_target else "no",
            NO_VALUE if fleet.utilisation is None else f"{fleet.utilisation:.0%}",
            usd(fleet.usd_per_million_tokens),
            NO_VALUE if fleet.tokens_per_kwh is None else f"{fleet.tokens_per_kwh / 1e6:,.3g}",
        ]
        for fleet in plan.fleets
    ]
    rows += [
        [f"({chip} only)", "not offered", *[NO_VALUE] * 6] for chip in plan.listed.absent_chips
    ]
    notes = ["Utilisation and energy are the hardware's, in the busy hours."]
    if not all(fleet.confirmed for fleet in plan.fleets):
        notes.append(
            f"~ marks a fleet that was run on a sample of {len(demand.sample):,} requests; the "
            f"others were run on {len(demand.whole):,}."
        )
    if "bought" not in plan.listed.pay and any(fleet.needs_purchase for fleet in plan.fleets):
        notes.append(
            "A fleet that needs a purchase ranks after those that need none. To rank by cost "
            "alone, add --pay on_demand,committed,bought,per_token."
        )
    if demand.cells > 1:
        notes.append(
            f"The traffic was planned as {demand.cells} equal cells. One pool may need less."
        )
    if plan.listed.absent_chips:
        notes.append("Not offered: there is no data for this model on it, or --pay rules it out.")
    return Table(
        "Fleets worth having",
        [
            *("Fleet", "Paid", "A month", "Budgets met", "On target", "Utilisation"),
            *("Per million tokens", "Million tokens a kWh"),
        ],
        rows,
        " ".join(notes),
        highlight=[0] if plan.fleets[0].meets_target else [],
    )


def _break_evens(plan: FleetPlan) -> Iterator[Section]:
    if not plan.break_evens:
        return
    metered = cheapest_metered(plan.offers, plan.demand)
    rented = {name for name, offer in plan.offers.items() if offer.option.on_demand}

    def row(even: BreakEven) -> list[str]:
        rate, hours = even.beats_per_token_above_rate, even.beats_on_demand_above_hours
        compared = even.option in rented and even.pay != "on demand"
        return [
            even.option,
            even.pay,
            usd(even.monthly_usd),
            NO_VALUE if rate is None else _rate(rate) if rate <= even.full_at_rate else "never",
            _rate(even.full_at_rate),
            NO_VALUE if not compared else "never" if hours is None else f"{hours:.1f}",
        ]

    yield Table(
        "Break-even for one replica",
        [
            *("Option", "Paid", "A month"),
            f"Beats {metered.name if metered else 'per token'} above (req/s)",
            "Full at (req/s)",
            "Beats on demand above (hours a day)",
        ],
        [row(even) for even in plan.break_evens],
        f"This traffic is {_rate(plan.demand.rate)} requests a second. A full replica runs full "
        "batches with no regard for budgets, so expect less of it.",
    )
    if metered:
        yield Plot("Owning against paying per token", partial(plots.by_rate, plan, metered))
    chosen = [member.option for member in plan.fleets[0].members]
    comparable = {even.option for even in plan.break_evens if even.pay != "on demand"} & rented
    if name := next((name for name in (*chosen, *plan.offers) if name in comparable), None):
        yield Plot(f"Ways to pay for one {name}", partial(plots.by_hours, plan, plan.offers[name]))


def _quotas(plan: FleetPlan) -> Iterator[Section]:
    for quota in plan.quotas:
        body = (
            f"Its limit of {quota.limit:,} {quota.quota.replace('_', ' ')} binds above "
            f"{_rate(quota.binds_above_rate)} requests a second, and this traffic is "
            f"{_rate(plan.demand.rate)}."
        )
        if quota.tokens_per_minute:
            body += (
                f" The traffic is over the limit on tokens in {quota.minutes_over_share:.0%} of "
                f"its minutes, and peaks at {quota.peak_tokens_per_minute:,.0f}."
            )
        yield Text(f"Where {quota.option}'s quota binds", body)
        if quota.tokens_per_minute and len(plan.demand.minutes) > 5:
            draw = partial(plots.minutes, plan, quota.tokens_per_minute)
            yield Plot(f"The traffic against {quota.option}'s quota", draw, wide=True)


def _sensitivity(plan: FleetPlan) -> Iterator[Section]:
    if not plan.what_ifs:
        return

    def cell(what_if: WhatIf) -> str:
        best, kept = what_if.winner, what_if.kept
        if not best.passes:
            return "no fleet meets the target"
        if best.mix == kept.mix:
            labels = ((what_if.offers[n].way.label, plan.offers[n].way.label) for n, _ in best.mix)
            paid = (label for label, before in labels if label != before)
            return ", ".join(["same", *dict.fromkeys(paid), usd(best.monthly_usd)])
        staying = usd(kept.monthly_usd) if kept.passes else f"meets {percent(kept.trial.met_share)}"
        name = fleet_name(best.mix, what_if.offers, plan.demand)
        return f"{name}, {usd(best.monthly_usd)} (staying: {staying})"

    changed = sum(what_if.winner.mix != what_if.kept.mix for what_if in plan.what_ifs)
    sampled = plan.demand.sample is not plan.demand.whole
    yield Table(
        f"The winner if a number is {SHIFT:.0%} off",
        ["What moves", f"{SHIFT:.0%} cheaper or better", f"{SHIFT:.0%} dearer or worse"],
        [[change, *map(cell, pair)] for change, pair in groupby(plan.what_ifs, lambda w: w.change)],
        f"The winner changes in {changed} of {len(plan.what_ifs)} cases."
        + (" Fleets and speeds that are new here were run on the sample." if sampled else ""),
    )


def _what_if_data(what_if: WhatIf, plan: FleetPlan) -> dict[str, Any]:
    best, kept = what_if.winner, what_if.kept
    return {
        "change": what_if.change,
        "direction": "better" if what_if.better else "worse",
        "winner_changes": best.mix != kept.mix or not best.passes,
        "winner": fleet_name(best.mix, what_if.offers, plan.demand) if best.passes else None,
        "monthly_usd": best.monthly_usd,
        "kept_monthly_usd": kept.monthly_usd,
        "kept_met_share": kept.trial.met_share,
    }


def _sources(plan: FleetPlan) -> Table:
    # (basis, source, date) -> option -> keys
    groups: dict[tuple[str, str, str], dict[str, list[str]]] = {}
    for name, offer in plan.offers.items():
        for path, figure in figures(offer.option):
            source = plan.listed.sources[name].get(figure.source or "")
            group = (figure.basis, source.title if source else "", source.date if source else "")
            key = path[-1] if path[0] in ("engine", "hosted") else ".".join(path)
            groups.setdefault(group, {}).setdefault(name, []).append(key)
    rows = []
    for (basis, title, date), options in groups.items():
        alike: dict[str, list[str]] = {}
        for name, keys in options.items():
            alike.setdefault(", ".join(keys), []).append(name)
        rows += [[", ".join(names), keys, basis, title, date] for keys, names in alike.items()]
    columns = ["Options", "Figures", "Basis", "Source", "Date"]
    return Table("Where the numbers come from", columns, rows, html_only=True)


def _pay(fleet: PlannedFleet) -> str:
    return " + ".join(dict.fromkeys(member.pay for member in fleet.members))


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
