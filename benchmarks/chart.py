"""One row for each suite: a dot for each case, and a mark at their geometric mean."""

import statistics
from pathlib import Path

_OURSELVES = ("copy", "f32", "tenths")  # rivals that are no other library


def draw(results: dict[tuple[str, str], list[float]], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rows = {key: ratios for key, ratios in results.items() if not any(word in key[1] for word in _OURSELVES)}
    rcParams["svg.fonttype"] = "none"
    figure = Figure((8, 1 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(rows.values()):
        mean = statistics.geometric_mean(ratios)
        axes.plot(ratios, [row] * len(ratios), "o", color="tab:blue", alpha=0.35, markersize=5, markeredgewidth=0)
        axes.plot(mean, row, "|", color="black", markersize=14)
        axes.annotate(f"{mean:.1f}x", (mean, row), xytext=(3, 5), textcoords="offset points", fontsize=8)
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [f"{suite}, against {rival}" for suite, rival in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.7), xlabel="adapter's speed over its rival's: each case, and the geometric mean")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
