"""A comparison of routers on a team's own fleet, led by what the gateway would save it."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from router.lab.plan.own_fleet import OwnFleet
from router.lab.report import Conclusion, LabReport, Stat, Table, percent, usd
from router.lab.savings import Bill, Savings
from router.lab.simulate import Comparison
from router.lab.simulate_report import build_report, describe_price
from router.lab.traffic import Traffic

_SPEEDS = {"learned": "learned by the gateway", "profiled": "from its profile"}
# A smaller difference, as a share of the logged bill, is within the simulation's error.
_SAME_BILL = 0.01


def build_savings_report(comparison: Comparison, savings: Savings, traffic: Traffic) -> LabReport:
    report, fleet = build_report(comparison, traffic), savings.fleet
    verdict = report.verdict
    if savings.logged:
        verdict = _verdict(savings, savings.logged, comparison.target)
    if fleet.caveat:
        verdict = replace(verdict, text=f"{verdict.text} {fleet.caveat}")
    speeds = [
        {"name": backend.name, "basis": backend.speed, "assumed_as": backend.assumed_as}
        for backend in fleet.backends
    ]
    return replace(
        report,
        verdict=verdict,
        title=f"{fleet.model.name} on your fleet, in simulation",
        subtitle=traffic.describe(),
        stats=[*_saving(savings), *report.stats],
        warnings=[*report.warnings, *fleet.warnings, *savings.warnings],
        sections=[_bills(savings), _fleet(fleet), *report.sections],
        data={
            **report.data,
            "model": fleet.model.name,
            "speeds": speeds,
            "savings": {
                "requests": savings.requests,
                "duration_s": savings.duration_s,
                "simulated": asdict(savings.simulated),
                "logged": savings.logged,
                "saved_usd": savings.saved_usd,
            },
        },
    )


def _verdict(savings: Savings, logged: Bill, target: float) -> Conclusion:
    simulated = savings.simulated
    saved_usd = logged.total_usd - simulated.total_usd
    same = abs(saved_usd) <= _SAME_BILL * logged.total_usd
    if same:
        money = "would have cost about the same"
    elif saved_usd > 0:
        money = f"would have saved {usd(saved_usd)} ({saved_usd / logged.total_usd:.0%})"
    else:
        money = f"would have cost {usd(-saved_usd)} more"
    on_target = (simulated.met_share or 0.0) >= target
    text = (
        f"In simulation, the gateway {money} over this log's {_span(savings.duration_s)}: "
        f"a bill of {usd(simulated.total_usd)} against {usd(logged.total_usd)}. "
        f"It met {percent(simulated.met_share, target)} of budgets"
    )
    if not on_target:
        text += f", short of the target of {percent(target)}"
    if logged.met_share is not None:
        text += f"; the log met {percent(logged.met_share)}"
    saves = saved_usd > 0 and not same
    return Conclusion(f"{text}.", "bad" if not on_target else "good" if saves else "mixed")


def _saving(savings: Savings) -> Iterator[Stat]:
    if (saved_usd := savings.saved_usd) is not None:
        label = "Saved" if saved_usd >= 0 else "Extra cost"
        yield Stat(label, usd(abs(saved_usd)), f"against the log, in {_span(savings.duration_s)}")


def _bills(savings: Savings) -> Table:
    bills = {"The gateway, simulated": savings.simulated, "The log": savings.logged}
    note = (
        "A log does not say what hardware cost, so that is the config's hourly price. "
        "The log's own times are judged by the same budgets."
    )
    return Table(
        f"The bill for these {_span(savings.duration_s)}",
        ["", "Budgets met", "Metered", "Hardware", "Total"],
        [
            [
                name,
                percent(it.met_share),
                *map(usd, (it.metered_usd, it.hardware_usd, it.total_usd)),
            ]
            for name, it in bills.items()
            if it
        ],
        note if savings.logged else "There is no logged spend to compare it with.",
        highlight=[0],
    )


def _fleet(fleet: OwnFleet) -> Table:
    rows = [
        [
            backend.name,
            str(backend.replicas),
            describe_price(backend.price),
            _SPEEDS.get(backend.speed, f"assumed: {backend.assumed_as}"),
        ]
        for backend in fleet.backends
    ]
    learned = any(it.speed == "learned" and it.option.engine for it in fleet.backends)
    note = "A learned engine is taken to hold no more at once than the gateway has seen it hold."
    return Table("Your fleet", ["Backend", "Replicas", "Price", "Speed"], rows, note * learned)


def _span(seconds: float) -> str:
    for unit, unit_s in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.3g} {unit}"
    return f"{seconds:.3g} seconds"
