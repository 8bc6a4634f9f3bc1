"""The load doubles, and stays there. The advice's trend takes that for a ramp at first."""

from itertools import pairwise

from benchmarks.scaling.autoscaler import by_advice
from benchmarks.scaling.day import PEAK_LOAD, SEED
from benchmarks.scaling.traffic import TRAFFIC


def step_table():
    traffic, step_s, duration_s = TRAFFIC["standard"], 2700.0, 6300.0
    workload = traffic.workload(
        lambda at_s: PEAK_LOAD / (2 if at_s < step_s else 1), PEAK_LOAD, duration_s, SEED
    )
    gateway, _ = traffic.serve(workload, duration_s, by_advice, 3, SEED)
    yield "Minutes after the step", "Replicas advised"
    for (_, _, before), (at_s, _, after) in pairwise(gateway.history):
        if after != before and at_s < duration_s:
            yield f"{(at_s - step_s) / 60:.0f}", f"{before} to {after}"
