"""A comparison of routers as a report."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from backends.sim.fleet import SimBackend
from backends.types import Price
from router.lab.closed_loop_tuning import CAPS
from router.lab.met_axis import height, stretch_near_all
from router.lab.report import COLORS, MUTED, Conclusion, LabReport, Plot, Stat, Table, percent, usd
from router.lab.scores import Run
from router.lab.simulate import POLICY, SPILL, STICKY, Comparison
from router.lab.traffic import Traffic

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, slots=True)
class RouterScore:
    name: str
    met_share: float
    metered_usd: float
    total_usd: float
    metered_usd_per_1k: float
    total_usd_per_1k: float
    met_share_by_class: dict[str, float]
    share_by_backend: dict[str, float]
    cached_share: float


def build_report(comparison: Comparison, traffic: Traffic) -> LabReport:
    scores = [_score(name, run, comparison) for name, run in comparison.runs.items()]
    ours, spill = scores[:2]
    requests = len(comparison.runs[POLICY].results)
    bound_usd = comparison.bound_usd
    bound_per_1k = None if bound_usd is None else 1000 * bound_usd / requests
    backends = [backend.name for backend in comparison.fleet]
    sticky = comparison.sticky
    rules = {"spill": spill} | ({"sticky": scores[2]} if sticky else {})
    shows_cache = any(score.cached_share for score in scores)
    warnings = list(traffic.warnings)
    if ours.met_share < comparison.target:
        warnings.append(
            f"The policy met {ours.met_share:.2%} of budgets, short of the target of "
            f"{percent(comparison.target)}. "
            f"Spill and {'sticky' if sticky else 'the bound'} are held to that lower share."
        )
    return LabReport(
        "simulate",
        _verdict(ours, rules, comparison),
        "Routers compared on a simulated fleet",
        f"{traffic.describe()} Fleet: {', '.join(map(_describe, comparison.fleet))}.",
        stats=[
            Stat(
                "Budgets met",
                percent(ours.met_share, comparison.target),
                f"target {percent(comparison.target)}",
            ),
            Stat("Metered spend", usd(ours.metered_usd_per_1k), "per 1,000 requests"),
            *(_against(name, ours, rule) for name, rule in rules.items()),
        ],
        warnings=warnings,
        sections=[
            Table(
                "Dollars per 1,000 requests",
                [
                    "Router",
                    "Budgets met",
                    "Metered",
                    "Total bill",
                    *["Cached"] * shows_cache,
                    *backends,
                ],
                [
                    [
                        score.name,
                        percent(score.met_share),
                        usd(score.metered_usd_per_1k),
                        usd(score.total_usd_per_1k),
                        *[f"{score.cached_share:.0%}"] * shows_cache,
                        *(f"{score.share_by_backend.get(name, 0):.0%}" for name in backends),
                    ]
                    for score in scores
                ],
                _footnote(comparison, bound_per_1k),
                highlight=[0],
            ),
            Plot(
                "Metered spend against budgets met",
                partial(_draw_frontier, scores, comparison, bound_per_1k),
                "Up and to the left is better. The vertical axis stretches as it nears 100%.",
                wide=True,
            ),
            Plot("The total bill", partial(_draw_bills, scores), wide=True),
            Table(
                "Budgets met by class",
                ["Router", *ours.met_share_by_class],
                [[s.name, *map(percent, s.met_share_by_class.values())] for s in scores],
                "custom holds the requests that give limits and name no class."
                if "custom" in ours.met_share_by_class
                else "",
                highlight=[0],
                html_only=True,
            ),
        ],
        data={
            "simulated": True,
            "traffic": traffic.describe(),
            "requests": requests,
            "duration_s": comparison.duration_s,
            "fleet": [
                {"name": b.name, "kind": b.kind, "replicas": b.replicas, "price": asdict(b.price)}
                for b in comparison.fleet
            ],
            "target": comparison.target,
            "floor": comparison.min_met_share,
            "routers": scores,
            "spill": {"limits": comparison.spill.limits, "reached": comparison.spill.reached},
            "sticky": sticky and sticky.setting._asdict() | {"reached": sticky.reached},
            "lower_bound_usd": bound_usd,
        },
    )


def _verdict(
    ours: RouterScore, rules: dict[str, RouterScore], comparison: Comparison
) -> Conclusion:
    def rank(name: str) -> tuple[float, float]:
        return -min(rules[name].met_share, comparison.min_met_share), rules[name].metered_usd

    name = min(rules, key=rank)
    rule = rules[name]
    on_target = ours.met_share >= comparison.target
    text = f"In simulation, the gateway met {percent(ours.met_share, comparison.target)} of budgets"
    if not on_target:
        text += f", short of the target of {percent(comparison.target)},"
    change = ours.metered_usd / rule.metered_usd - 1 if rule.metered_usd else None
    if change is None and ours.metered_usd:
        spent = f"{usd(ours.metered_usd_per_1k)} per 1,000 requests on tokens, against nothing for"
    elif change is None:
        spent = "nothing on tokens, as did"
    elif round(change, 2) == 0:
        spent = "the same on tokens as"
    else:
        spent = f"{abs(change):.0%} {'less' if change < 0 else 'more'} on tokens than"
    text += (
        f" and spent {spent} the best fixed rule ({name}, tuned in hindsight), "
        f"which met {percent(rule.met_share)}."
    )
    cheaper = ours.metered_usd <= rule.metered_usd
    return Conclusion(text, "bad" if not on_target else "good" if cheaper else "mixed")


def _score(name: str, run: Run, comparison: Comparison) -> RouterScore:
    total_usd = run.cost_usd + comparison.hourly_usd
    by_class: dict[str, Run] = {}
    for result in run.results:
        by_class.setdefault(result.budget.class_name, Run([])).results.append(result)
    return RouterScore(
        name,
        run.met_share,
        run.cost_usd,
        total_usd,
        run.usd_per_1k,
        1000 * total_usd / len(run.results),
        {class_name: by_class[class_name].met_share for class_name in sorted(by_class)},
        run.backend_shares,
        run.cached_share,
    )


def _against(name: str, ours: RouterScore, rule: RouterScore) -> Stat:
    return Stat(
        f"Against tuned {name}",
        _ratio(ours.metered_usd_per_1k, rule.metered_usd_per_1k),
        f"metered; {_ratio(ours.total_usd_per_1k, rule.total_usd_per_1k)} on the total bill",
    )


def _describe(backend: SimBackend) -> str:
    name = backend.name if backend.replicas == 1 else f"{backend.replicas} x {backend.name}"
    return f"{name} ({describe_price(backend.price)})"


def describe_price(price: Price) -> str:
    hourly = f"{usd(price.hourly)} an hour"
    if not price.metered:
        return hourly
    tokens = f"${price.input:g} in, ${price.output:g} out per million tokens"
    return f"{hourly} and {tokens}" if price.hourly else tokens


def _ratio(ours: float, theirs: float) -> str:
    if not theirs:
        return f"{usd(ours)} against $0" if ours else "equal"
    return f"{ours / theirs:.2f} x"


def _footnote(comparison: Comparison, bound_per_1k: float | None) -> str:
    spill, min_met_share = comparison.spill, percent(comparison.min_met_share)
    limits = ", ".join(f"{limit} in flight on {name}" for name, limit in spill.limits.items())
    rule = f"Spill ({limits or 'no limits'}) is the"
    sentences = [
        "The total bill adds hardware paid by the hour. The last columns are shares of requests.",
        f"{rule} cheapest that meets {min_met_share}."
        if spill.reached
        else f"{rule} closest to {min_met_share}, which none meets.",
    ]
    if sticky := comparison.sticky:
        cap, active_s, _ = sticky.setting
        sentences.append(
            "Sticky keeps every conversation on the cheapest engines."
            if cap == CAPS[-1]
            else f"Sticky caps the contexts active in the last {active_s:g} s at {cap:.0%} of an "
            "engine's KV memory."
        )
    if bound_per_1k:
        sentences.append(
            f"Lower bound: no policy could meet {min_met_share} for under {usd(bound_per_1k)}."
        )
    elif bound_per_1k is not None:
        sentences.append("The lower bound on metered spend is $0 here.")
    return " ".join(sentences)


def _draw_frontier(
    scores: list[RouterScore], comparison: Comparison, bound_per_1k: float | None, axes: "Axes"
) -> None:
    requests = len(comparison.runs[POLICY].results)
    axes.scatter(
        [1000 * cost_usd / requests for _, cost_usd in comparison.spill_tried],
        [height(met_share) for met_share, _ in comparison.spill_tried],
        s=7,
        color=MUTED,
        alpha=0.45,
        linewidths=0,
        label="other spill limits",
    )
    for score, color, marker in zip(scores, COLORS, "*Dov^sPX", strict=False):
        size = 240 if score.name == POLICY else 70 if score.name in (SPILL, STICKY) else 45
        point = (score.metered_usd_per_1k, height(score.met_share))
        axes.scatter(*point, s=size, color=color, marker=marker, label=score.name, zorder=3)
    axes.axhline(height(comparison.target), color=MUTED, linestyle="--", lw=1, label="target")
    if bound_per_1k is not None:
        point = (bound_per_1k, height(comparison.min_met_share))
        axes.scatter(*point, s=160, color=COLORS[-1], marker="|", label="lower bound")
    stretch_near_all(axes)
    axes.set_xlabel("Metered USD per 1,000 requests")


def _draw_bills(scores: list[RouterScore], axes: "Axes") -> None:
    names = [f"{score.name} ({percent(score.met_share)} met)" for score in scores]
    metered = [score.metered_usd_per_1k for score in scores]
    hourly = [score.total_usd_per_1k - score.metered_usd_per_1k for score in scores]
    axes.barh(names, hourly, color=MUTED, label="paid by the hour")
    axes.barh(names, metered, left=hourly, color=COLORS[0], label="metered")
    axes.invert_yaxis()
    axes.yaxis.grid(False)
    axes.set_xlabel("USD per 1,000 requests")
