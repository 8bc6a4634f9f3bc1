from types import SimpleNamespace

import pytest

from router.lab.loadtest.summary import FailureCount
from router.lab.loadtest.thresholds import ThresholdResult
from router.lab.loadtest.verdict import verdict_on
from router.lab.workload import Arrival
from router.policy.budget import BUILT_IN_CLASSES

HELD = ThresholdResult("met", "min", 0.5, 0.9, passed=True)
BROKEN = ThresholdResult("ttft_p99", "max", 0.8, 1.2, passed=False)
UNMEASURED = ThresholdResult("cost_usd", "max", 1, None, passed=False)


@pytest.mark.parametrize(
    ("met", "failed", "stopped", "thresholds", "opening"),
    [
        (10, 0, False, [], "On target: 100.0% of 10 requests"),
        (9, 1, False, [], "Short of the target of 99.0%: 90.0%"),
        (9, 0, False, [HELD], "Passed"),
        (10, 0, False, [HELD, BROKEN], "Failed: ttft_p99 was 1.20 s, over the maximum of 800 ms."),
        (10, 0, False, [UNMEASURED], "Failed: cost_usd could not be measured."),
        (0, 10, True, [], "Failed: none of 10 requests was answered. Most ended with timeout."),
        (10, 0, True, [HELD], "No verdict"),
    ],
)
def test_the_verdict_opens_with_the_outcome(met, failed, stopped, thresholds, opening):
    result = SimpleNamespace(arrival=Arrival(0, 1, 1, budget=BUILT_IN_CLASSES["batch"]))
    run = SimpleNamespace(results=[result] * 10, stopped_early=stopped)
    total = SimpleNamespace(requests=10, met=met, failed=failed, met_share=met / 10)
    summary = SimpleNamespace(total=total, errors={"timeout": FailureCount(failed, "")})
    assert verdict_on(run, summary, thresholds).text.startswith(opening)
