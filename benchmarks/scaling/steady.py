"""On steady load: the saving that is predicted for one more replica, and what it then saves."""

from benchmarks.scaling.traffic import TRAFFIC

# The traffic, its load, the replicas to start from, and how long the load takes to settle.
CASES = [
    ("chat", 3, (1, 2), 100),
    ("standard", 4, (1, 2, 3), 100),
    ("voice", 3, (1, 2, 3), 100),
    ("agents", 4, (1, 2, 3), 400),
]
MEASURED_S = 900


def measure(name, load, replicas, settle_s, seed=1):
    """The bill for an hour, and the mean saving that the advice gave for one more replica."""
    traffic, until_s, savings = TRAFFIC[name], settle_s + MEASURED_S, []

    def rule(gateway, now):
        advice = gateway.scaling_advice(now)["gpu"]
        if settle_s + 300 <= now < until_s:
            savings.append(advice.now.usd_per_hour - advice.one_more.usd_per_hour)
        return replicas

    workload = traffic.workload(lambda _: load, load, until_s, seed)
    _, run = traffic.serve(workload, until_s, rule, replicas, seed)
    spill_usd = run.between(settle_s, until_s).cost_usd * 3600 / MEASURED_S
    return replicas * traffic.gpu.price.hourly + spill_usd, sum(savings) / len(savings)


def steady_table(pool):
    yield "Traffic", "Replicas", "Predicted saving, USD an hour", "Real saving", "Error"
    runs = {
        (name, count): pool.submit(measure, name, load, count, settle_s)
        for name, load, counts, settle_s in CASES
        for count in (*counts, counts[-1] + 1)
    }
    for name, _, counts, _ in CASES:
        for count in counts:
            bill_usd, predicted = runs[name, count].result()
            real = bill_usd - runs[name, count + 1].result()[0]
            error = f"{(predicted - real) / abs(real):+.0%}"
            yield f"`{name}`", f"{count} to {count + 1}", f"{predicted:.2f}", f"{real:.2f}", error
