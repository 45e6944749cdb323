"""Print how many times as fast adapter is as each rival. Run it on an otherwise idle machine."""

import argparse
import statistics
from collections import defaultdict

import torch
from suites import SUITES
from timing import race


def run(suite: str, rounds: int, only: str) -> None:
    ratios = defaultdict(list)
    for name, ours, groups in SUITES[suite]():
        if only not in name:
            continue
        times = race(
            {"adapter": ours} | {key: call for group in groups.values() for key, call in group.items()}, rounds
        )
        row = f"{name:50} {times['adapter'] * 1e3:8.3f} ms"
        for rival, group in groups.items():
            ratios[rival].append(min(times[key] for key in group) / times["adapter"])
            row += f"  {ratios[rival][-1]:5.2f}x {rival}"
        print(row, flush=True)
    for rival, values in ratios.items():
        print(f"{suite}: {statistics.geometric_mean(values):.2f}x {rival}, worst {min(values):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["all", *SUITES], nargs="?", default="all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    options = parser.parse_args()
    with torch.no_grad():
        for suite in SUITES if options.suite == "all" else [options.suite]:
            run(suite, options.rounds, options.only)


if __name__ == "__main__":
    main()
