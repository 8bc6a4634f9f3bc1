"""The tables of docs/benchmarks.md on scaling.

python -m benchmarks.scaling steady
python -m benchmarks.scaling step
python -m benchmarks.scaling day [TRAFFIC ...] [--hours 24]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scaling.day import day_table
from benchmarks.scaling.steady import steady_table
from benchmarks.scaling.step import step_table
from benchmarks.scaling.traffic import TRAFFIC


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("table", choices=["steady", "step", "day"])
    parser.add_argument("traffic", nargs="*", default=["chat", "agents"], help=", ".join(TRAFFIC))
    parser.add_argument("--hours", type=float, default=24, help="how long the day lasts")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        if arguments.table == "steady":
            rows = steady_table(pool)
        elif arguments.table == "step":
            rows = step_table()
        else:
            rows = day_table(pool, arguments.traffic, 3600 * arguments.hours)
        for number, row in enumerate(rows):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            if not number:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
