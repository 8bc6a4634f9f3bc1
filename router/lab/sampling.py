"""Long traffic cut down to what can be simulated: whole stretches of time, so that bursts stay
bursts, taken evenly from the quietest to the busiest."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

from router.lab.workload import Workload

_STRETCHES = 16
# An engine has drained long before this, and a longer silence only takes time to simulate.
_LONGEST_GAP_S = 30.0


def stretches(workload: Workload, requests: float) -> Workload:
    """About this many requests, as stretches of time joined in their order."""
    if len(workload) <= 1.25 * requests:
        return workload
    start_s = workload[0].at_s
    span_s = workload[-1].at_s - start_s
    count = round(_STRETCHES * len(workload) / requests)
    length_s = span_s / count
    numbers = [min(int((a.at_s - start_s) / length_s), count - 1) for a in workload]
    tokens: Counter[int] = Counter()
    for number, arrival in zip(numbers, workload, strict=True):
        tokens[number] += arrival.input_tokens + arrival.output_tokens
    ranked = sorted(range(count), key=tokens.__getitem__)
    # Where a few stretches hold most of the traffic, an even pick would miss them or drown in
    # them. So each group of like stretches gives the one that is nearest to the group's mean.
    chosen = []
    for group in range(_STRETCHES):
        alike = ranked[group * count // _STRETCHES : (group + 1) * count // _STRETCHES]
        mean = fmean(tokens[number] for number in alike)
        chosen.append(min((abs(tokens[number] - mean), number) for number in alike)[1])
    places = {number: place for place, number in enumerate(sorted(chosen))}
    joined = [
        replace(arrival, at_s=arrival.at_s - start_s - (number - places[number]) * length_s)
        for number, arrival in zip(numbers, workload, strict=True)
        if number in places
    ]
    return joined if len(joined) > requests / 4 else workload[: int(requests)]


def without_silences(workload: Workload) -> Workload:
    shortened, cut_s, previous_s = [], workload[0].at_s, workload[0].at_s
    for arrival in workload:
        cut_s += max(arrival.at_s - previous_s - _LONGEST_GAP_S, 0)
        previous_s = arrival.at_s
        shortened.append(replace(arrival, at_s=arrival.at_s - cut_s))
    return shortened
