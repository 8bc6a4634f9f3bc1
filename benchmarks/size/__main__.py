"""Runs each load against a fresh gateway, and prints the medians as a Markdown table."""

import argparse
import gc
import sys
from collections import defaultdict
from statistics import median

import uvloop

from benchmarks.overhead.gateways import raise_file_limit, started, three_digits
from benchmarks.size import bodies, fleets, ledgers

LOADS = {
    load.__name__: load
    for load in (
        bodies.agent_turn,
        bodies.huge_bodies,
        fleets.many_endpoints,
        fleets.many_models,
        fleets.many_queues,
        ledgers.usage_of_one_key,
        ledgers.start_with_store,
    )
}


async def run(names, rounds):
    samples = defaultdict(list)
    async with started("direct") as upstream:
        for name in names * rounds:
            gc.collect()
            async for label, value in LOADS[name](upstream.url):
                print(f"{label}: {value:.2f}", file=sys.stderr)
                samples[label].append(value)
    return samples


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.size", description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    raise_file_limit()
    # The caller's own pauses would be charged to the gateway.
    gc.disable()
    samples = uvloop.run(run(options.loads, options.rounds))
    print("| | Median | Most |\n|---|--:|--:|")
    for label, values in samples.items():
        print(f"| {label} | {three_digits(median(values))} | {three_digits(max(values))} |")


if __name__ == "__main__":
    main()
