"""Runs every scenario against every gateway, and prints the medians as a Markdown table."""

import argparse
import gc
import sys
from collections import defaultdict
from statistics import median

import uvloop

from benchmarks.overhead.gateways import (
    LAST_RELEASE,
    install,
    raise_file_limit,
    started,
    three_digits,
)
from benchmarks.overhead.scenarios import SCENARIOS, warm_up

GATEWAYS = ("direct", "latency-router", LAST_RELEASE, "vllm-router", "litellm")
ROWS = {
    "request_us": "CPU per unstreamed request, µs",
    "requests_per_s": "Unstreamed requests a second",
    "token_us": "CPU per streamed token, µs",
    "token_delay_p99_ms": "A token's transit time, p99, ms",
    "ttft_p50_ms": "First token, p50, ms",
    "ttft_p50_added_ms": "... added to a direct call",
    "ttft_p99_ms": "First token, p99, ms",
    "ttft_p99_added_ms": "... added to a direct call",
    "request_100kb_us": "CPU per 100 KB prompt, µs",
    "request_400kb_us": "CPU per 400 KB prompt, µs",
    "slow_500_us": "CPU per slow stream, of 500, µs",
    "slow_5000_us": "CPU per slow stream, of 5,000, µs",
    "slow_5000_open": "... most open at once",
    "slow_5000_mib": "... peak resident memory, MiB",
    "stream_kib": "... memory for each further stream, KiB",
    "rest_mib": "Resident memory at rest, MiB",
    "start_s": "Start to ready, s",
}
# A direct call has no gateway whose CPU or memory could be measured.
_DIRECT_FIGURES = ("requests_per_s", "token_delay_p99_ms", "ttft_p50_ms", "ttft_p99_ms")


async def measure(name, scenarios, upstream):
    if name == "direct":
        figures = await run_scenarios(upstream, scenarios - {"long_prompts", "slow_streams"})
        return {key: figures[key] for key in _DIRECT_FIGURES if key in figures}
    async with started(name, upstream.url) as gateway:
        # LiteLLM cannot open streams fast enough to have 5,000 at once.
        skipped = {"slow_streams"} if name == "litellm" else set()
        return await run_scenarios(gateway, scenarios - skipped)


async def run_scenarios(gateway, names):
    figures = await warm_up(gateway)
    for name, scenario in SCENARIOS.items():
        if name in names:
            gc.collect()
            figures |= await scenario(gateway)
    return figures


async def run(options):
    samples = {name: defaultdict(list) for name in options.gateways}
    async with started("direct") as upstream:
        for turn in range(options.rounds):
            for name in options.gateways:
                # LiteLLM's loads take minutes, so they run once. It still starts in every round:
                # a first start may read its files from the disk.
                scenarios = set() if name == "litellm" and turn else set(options.scenarios)
                figures = await measure(name, scenarios, upstream)
                print(name, {key: round(n, 2) for key, n in figures.items()}, file=sys.stderr)
                for key, value in figures.items():
                    samples[name][key].append(value)
    return {
        name: {key: median(values) for key, values in figures.items()}
        for name, figures in samples.items()
    }


def print_table(results):
    direct = results.get("direct", {})
    for name, figures in results.items():
        for key in ("ttft_p50", "ttft_p99"):
            if name != "direct" and f"{key}_ms" in direct:
                figures[f"{key}_added_ms"] = figures[f"{key}_ms"] - direct[f"{key}_ms"]
    print("| |", " | ".join(results), "|")
    print("|---|" + "--:|" * len(results))
    for key, label in ROWS.items():
        values = [figures.get(key) for figures in results.values()]
        if any(values):
            print(f"| {label} |", " | ".join(map(three_digits, values)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateways", nargs="+", choices=GATEWAYS, default=GATEWAYS)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.gateways:
        install(name)
    raise_file_limit()
    # The caller's own pauses would be charged to the gateway.
    gc.disable()
    print_table(uvloop.run(run(options)))


if __name__ == "__main__":
    main()
