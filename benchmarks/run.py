"""Print how many times as fast adapter is as each rival, and draw a chart. Run it on an otherwise idle machine."""

import argparse
import multiprocessing
import os
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from chart import draw
from timing import race
from tqdm import tqdm

SUITES = {
    **dict.fromkeys(("reorder", "pooling", "lrn", "convolution"), "peers"),
    **dict.fromkeys(("gradients", "bf16", "functions", "int8", "binary"), "suites"),
    **dict.fromkeys(("pointwise", "recurrent", "calls", "scaling"), "suites"),
    **dict.fromkeys(("inference", "training"), "models"),
}


def measure(suite: str, rounds: int, only: str) -> dict[str, list[float]]:
    """Each group of rivals' ratios, case by case. The fastest of a group is the one that counts."""
    module, ratios = import_module(SUITES[suite]), defaultdict(list)
    if hasattr(module, "torch"):
        module.torch.set_grad_enabled(False)
    for name, ours, groups in tqdm(getattr(module, suite)(), suite, unit=" cases", leave=False, disable=None):
        if only not in name:
            continue
        times = race(
            {"adapter": ours} | {key: call for group in groups.values() for key, call in group.items()}, rounds
        )
        row = f"{name:52} {times['adapter'] * 1e3:8.3f} ms"
        for rival, group in groups.items():
            ratios[rival].append(min(times[key] for key in group) / times["adapter"])
            row += f"  {ratios[rival][-1]:5.2f}x {rival}"
        tqdm.write(row)
    return dict(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    options, results = parser.parse_args(), {}
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite {min(unknown)}: choose from {', '.join(SUITES)}")
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))  # Paddle would set 1
    for suite in tqdm(options.suites or SUITES, unit=" suites", disable=None):
        # Paddle brings its own oneDNN, which cannot share a process with another.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(measure, suite, options.rounds, options.only).result()
        results |= {(suite, rival): ratios for rival, ratios in found.items()}
    print("\n| Suite | Rival | Cases | Mean | Worst |\n| --- | --- | --- | --- | --- |")
    for (suite, rival), ratios in results.items():
        print(f"| `{suite}` | {rival} | {len(ratios)} | {statistics.geometric_mean(ratios):.2f} | {min(ratios):.2f} |")
    draw(results, options.chart)


if __name__ == "__main__":
    main()
