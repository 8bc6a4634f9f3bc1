"""Whether a load test passed, in a sentence or two."""

from collections.abc import Sequence
from statistics import fmean

from router.lab.loadtest.runner import LoadRun
from router.lab.loadtest.summary import Summary
from router.lab.loadtest.thresholds import ThresholdResult
from router.lab.report import Conclusion, percent
from router.lab.words import counted


def verdict_on(run: LoadRun, summary: Summary, thresholds: Sequence[ThresholdResult]) -> Conclusion:
    """It opens with "Failed" or "Passed" only where the exit code says the same."""
    total = summary.total
    if not total.requests:
        return Conclusion("No verdict: the run was stopped before any request had ended.", "mixed")
    if total.failed == total.requests:
        code = max(summary.errors, key=lambda code: summary.errors[code].requests)
        sent = counted(total.requests, "request")
        return Conclusion(f"Failed: none of {sent} was answered. Most ended with {code}.", "bad")

    targets = [result.arrival.budget.target for result in run.results if result.arrival.budget]
    target = round(fmean(targets or [1.0]), 6)
    met = percent(total.met_share, target)
    outcome = f"{met} of {counted(total.requests, 'request')} met the budget"
    if total.failed:
        outcome += f", and {total.failed:,} got no whole answer"
    if run.stopped_early:
        return Conclusion(f"No verdict: the run was stopped early. Until then {outcome}.", "mixed")
    if breaches := [_breach(threshold) for threshold in thresholds if not threshold.passed]:
        return Conclusion(f"Failed: {'; '.join(breaches)}. {outcome}.", "bad")
    if thresholds:
        return Conclusion(f"Passed: every threshold held. {outcome}.", "good")

    if total.met / total.requests < target:
        return Conclusion(f"Short of the target of {percent(target)}: {outcome}.", "bad")
    return Conclusion(f"On target: {outcome}.", "good")


def _breach(threshold: ThresholdResult) -> str:
    limit = threshold.show(threshold.limit)
    if threshold.measured is None:
        return f"{threshold.name} could not be measured"
    side = "under the minimum" if threshold.bound == "min" else "over the maximum"
    return f"{threshold.name} was {threshold.show(threshold.measured)}, {side} of {limit}"
