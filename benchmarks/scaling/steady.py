"""On steady load: the saving that is predicted for one more replica, and what it then saves."""

from benchmarks.scaling.traffic import TRAFFIC

# By traffic: its load, and the most replicas to start from.
CASES = {"chat": (3, 2), "standard": (4, 3), "voice": (3, 3), "agents": (4, 3)}
# Conversations take longer to fill a fleet than single requests.
SETTLE_S = {"agents": 400}


def measure(name, load, replicas, measured_s=900, seed=1):
    """The bill for an hour, and the mean saving that the advice gave for one more replica."""
    traffic, settle_s, savings = TRAFFIC[name], SETTLE_S.get(name, 100), []
    until_s = settle_s + measured_s

    def rule(gateway, now):
        advice = gateway.scaling_advice(now)["gpu"]
        if settle_s + 300 <= now < until_s:
            savings.append(advice.now.usd_per_hour - advice.one_more.usd_per_hour)
        return replicas

    workload = traffic.workload(lambda _: load, load, until_s, seed)
    _, run = traffic.serve(workload, until_s, rule, replicas, seed)
    spill_usd = run.between(settle_s, until_s).cost_usd * 3600 / measured_s
    return replicas * traffic.gpu.price.hourly + spill_usd, sum(savings) / len(savings)


def saving(name, load, replicas, measured_s):
    """What one more replica was predicted to save in an hour, and what it saved."""
    return _saving(*(measure(name, load, it, measured_s) for it in (replicas, replicas + 1)))


def _saving(measured, with_one_more):
    bill_usd, predicted_usd = measured
    return predicted_usd, bill_usd - with_one_more[0]


def steady_table(pool):
    yield "Traffic", "Replicas", "Predicted saving, USD an hour", "Real saving", "Error"
    runs = {
        (name, count): pool.submit(measure, name, load, count)
        for name, (load, most) in CASES.items()
        for count in range(1, most + 2)
    }
    for (name, count), run in runs.items():
        if not (larger := runs.get((name, count + 1))):
            continue
        predicted, real = _saving(run.result(), larger.result())
        error = f"{(predicted - real) / abs(real):+.0%}"
        yield f"`{name}`", f"{count} to {count + 1}", f"{predicted:.2f}", f"{real:.2f}", error
