"""The tables of docs/benchmarks.md on routing, from simulated backends in virtual time.

    python -m benchmarks.routing TRACES [TABLE ...] [--seeds N] [--agents FOLDER]

TRACES is a folder with the files that `scenarios` names, from Azure/AzurePublicDataset (CC-BY-4.0)
and kvcache-ai/Mooncake (Apache-2.0). `agents` says what FOLDER holds. Tuning the baselines takes
most of the time, so they are kept in the folder that ROUTING_CACHE names, by default build/routing.
Delete that after changing the simulator.
"""

import argparse
import json
from functools import partial
from hashlib import sha256
from pathlib import Path

from benchmarks.routing import ablation, agents, fairness, fleets, scenarios
from benchmarks.routing.mishaps import overload, recovery
from benchmarks.routing.rules import cache_folder
from benchmarks.routing.scenarios import Score, with_target
from router.lab import virtual
from router.lab.baselines import Spill
from router.lab.baselines_tuning import RULE_CONDITIONS, tune_spill
from router.policy.types import Settings

KEPT = cache_folder() / "spill"


def limits_file(workload, scenario, seed):
    return (
        KEPT / sha256(repr((workload, scenario.fleet, scenario.floor, seed)).encode()).hexdigest()
    )


def spill(scenario, traces, seed):
    workload = scenario.traffic(traces, seed)
    file = limits_file(workload, scenario, seed)
    if not file.exists():
        limits = tune_spill(workload, scenario.fleet, scenario.floor, seed).limits
        KEPT.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(limits))
    rule = Spill(json.loads(file.read_text()))
    run = virtual.run(rule, workload, scenario.fleet, seed, RULE_CONDITIONS)
    return run.between(scenario.from_s)


def against_spill(chosen, traces, seeds):
    yield "Scenario", "latency-router", "Spill, tuned in hindsight", "Spend against spill"
    for name, scenario in chosen.items():
        ours = scenario.score(traces, seeds)
        theirs = Score.of([spill(scenario, traces, seed) for seed in seeds])
        yield f"`{name}`", ours, theirs, f"{ours.usd_per_1k / theirs.usd_per_1k:.2f}"


def prefixes(traces, seeds):
    yield "Scenario", "With prefix awareness", "Without", "Spend against that"
    for name, scenario in scenarios.PREFIXES.items():
        on = scenario.score(traces, seeds)
        off = scenario.score(traces, seeds, Settings(prefix_cache=False))
        yield f"`{name}`", on, off, f"{on.usd_per_1k / off.usd_per_1k:.2f}"


def targets(traces, seeds):
    yield "Scenario", "Target 99%", "Target 90%", "Spend against 99%"
    for name, scenario in scenarios.REFERENCE.items():
        usual, lenient = (it.score(traces, seeds) for it in (scenario, with_target(scenario, 0.9)))
        yield f"`{name}`", usual, lenient, f"{lenient.usd_per_1k / usual.usd_per_1k:.2f}"


TABLES = {
    "reference": partial(against_spill, scenarios.REFERENCE),
    "prefixes": prefixes,
    "unlike": partial(against_spill, scenarios.UNLIKE),
    "other": partial(against_spill, scenarios.OTHER),
    "recovery": recovery,
    "overload": overload,
    "ablation": ablation.over_fleets,
    "ablation-events": partial(ablation.in_their_scenarios, ablation.SCENARIO_OF),
    "targets": targets,
    "floods": partial(fairness.floods, 1),
    "floods-replicas": partial(fairness.floods, 3),
    "near-share": fairness.near_share,
    "backlogs": partial(fairness.backlogs, 1),
    "backlogs-replicas": partial(fairness.backlogs, 3),
    "split": fairness.split,
    "fleets": lambda *_: fleets.against_rule(fleets.REPORTING_SEEDS),
    "fleets-tuning": lambda *_: fleets.against_rule(fleets.TUNING_SEEDS),
}
AGENT_TABLES = {
    "agents": agents.against_rules,
    "agent-replicas": agents.over_replicas,
    "ablation-agents": partial(ablation.in_their_scenarios, ablation.AGENT_SCENARIO_OF),
}
TABLES |= AGENT_TABLES


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.routing", description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument(
        "tables", nargs="*", help=f"of {', '.join(TABLES)}; default: all that have their data"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--agents", type=Path, help="the folder of the WEKA conversations")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"no table is called {', '.join(unknown)}")
    default = [name for name in TABLES if arguments.agents or name not in AGENT_TABLES]
    for name in arguments.tables or default:
        print(f"\n{name}\n")
        folder = arguments.agents if name in AGENT_TABLES and arguments.agents else arguments.traces
        for number, row in enumerate(TABLES[name](folder, range(arguments.seeds))):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            if not number:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
