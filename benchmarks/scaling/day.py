"""A day whose load varies fivefold: following the advice, against other ways to size the fleet."""

from itertools import pairwise
from typing import NamedTuple

from benchmarks.scaling.autoscaler import (
    Hpa,
    by_advice,
    by_schedule,
    fixed,
    kv_usage,
    queue_length,
)
from benchmarks.scaling.traffic import MAX_REPLICAS, TRAFFIC, day

SEED, PEAK_LOAD = 1, 5.0
# The schedule in hindsight may change this often.
PERIOD_S = 300.0
GAUGES = {"queue": queue_length, "kv": kv_usage}
# Each HPA gets the best of these targets for a replica. Agents hold far more KV memory than chat.
TARGETS = {"queue": (0.2, 0.5), "kv": (0.2, 0.3, 0.45)}
AGENTS_TARGETS = TARGETS | {"kv": (0.55, 0.7, 0.85)}


class Outcome(NamedTuple):
    usd_per_hour: float
    met_share: float
    # How often the number that was wanted changed direction.
    reversals: int
    # For each period: what spilled, and the share of budgets met.
    periods: list[tuple[float, float]]


def run_day(name, duration_s, how, setting=None):
    traffic, replicas = TRAFFIC[name], 1
    if how == "fixed":
        rule, replicas = fixed(setting), setting
    elif how == "schedule":
        rule, replicas = by_schedule(setting, PERIOD_S, traffic.scale.startup_s), setting[0]
    elif how == "advice":
        rule = by_advice
    else:
        rule = Hpa(GAUGES[how], setting, traffic.scale)
    workload = traffic.workload(day(duration_s, high=PEAK_LOAD), PEAK_LOAD, duration_s, SEED)
    gateway, run = traffic.serve(workload, duration_s, rule, replicas, SEED)
    wanted = [count for at, _, count in gateway.history if at < duration_s]
    rises = [after > before for before, after in pairwise(wanted) if after != before]
    starts = (number * PERIOD_S for number in range(round(duration_s / PERIOD_S)))
    periods = (run.between(start, start + PERIOD_S) for start in starts)
    return Outcome(
        traffic.bill_usd(gateway, run, 0, duration_s) * 3600 / duration_s,
        run.met_share,
        sum(before != after for before, after in pairwise(rises)),
        [(period.cost_usd, period.met_share) for period in periods],
    )


def best_schedule(by_size, scale):
    """The cheapest sizes, period by period, from what each fixed size did. Starts are paid for."""
    start_usd, period_usd = (scale.hourly_usd * s / 3600 for s in (scale.startup_s, PERIOD_S))
    paths = {size: (0.0, []) for size in by_size}
    for periods in zip(*(outcome.periods for outcome in by_size.values()), strict=True):
        # A size is no choice where it misses clearly more than the best one.
        least_met = min(max(met for _, met in periods), 0.99) - 0.01
        ways = [(usd, path, size) for size, (usd, path) in paths.items()]
        paths = {}
        for size, (spill_usd, met) in zip(by_size, periods, strict=True):
            if met >= least_met:
                usd, path = min((usd + start_usd * max(size - n, 0), it) for usd, it, n in ways)
                paths[size] = usd + size * period_usd + spill_usd, [*path, size]
    return min(paths.values())[1]


def day_table(pool, names, duration_s):
    yield "Traffic", "Sized by", "USD an hour", "Against hindsight", "Budgets met", "Reversals"
    for name in names:

        def start(how, setting=None, name=name):
            return pool.submit(run_day, name, duration_s, how, setting)

        sizes = {size: start("fixed", size) for size in range(1, MAX_REPLICAS - 1)}
        advice = start("advice")
        targets = AGENTS_TARGETS if name == "agents" else TARGETS
        hpas = {how: {it: start(how, it) for it in targets[how]} for how in GAUGES}
        by_size = {size: future.result() for size, future in sizes.items()}
        hindsight = start("schedule", best_schedule(by_size, TRAFFIC[name].scale)).result()
        rows = {"The advice": advice.result(), "The best schedule in hindsight": hindsight}
        for label, futures in (
            ("The best fixed size: {}", sizes),
            ("Queue length, at its best target: {}", hpas["queue"]),
            ("KV use, at its best target: {}", hpas["kv"]),
        ):
            setting = min(futures, key=lambda it, futures=futures: _rank(futures[it].result()))
            rows[label.format(setting)] = futures[setting].result()
        for target, future in hpas["kv"].items():
            if future.result() not in rows.values():
                rows[f"KV use, at {target}"] = future.result()
        for label, it in rows.items():
            ratio = f"{it.usd_per_hour / hindsight.usd_per_hour:.3f}"
            met = f"{it.met_share:.1%}"
            yield f"`{name}`", label, f"{it.usd_per_hour:.2f}", ratio, met, it.reversals


def _rank(outcome):
    return max(0.99 - outcome.met_share, 0), outcome.usd_per_hour
