"""Draws size against KL divergence, from the results of `benchmarks.quality`.

python -m benchmarks.quality_plot [RESULTS] [OUT]
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.quality_table import RESULTS, Row, envelope, is_mix

STYLES = {
    "ours": {"label": "localmla", "color": "#1f6fb4", "marker": "o"},
    "stock": {"label": "llama.cpp, with an importance matrix", "color": "#d9730d", "marker": "s"},
    "mix": {
        "label": "The same, with attention and head in Q8_0",
        "color": "#7a7a7a",
        "marker": "^",
    },
}
TITLES = {"granite": "Granite 3.1 1B-A400M", "smollm2": "SmolLM2 135M"}
VARIANTS = ("fp8 cache", "GPU's rounding")  # the same weights again, which would crowd the plot


def point_of(row: Row) -> tuple[float, float]:
    return row["bytes"] / 1e6, row["kl_mean"]


def kind_of(name: str, row: Row) -> str:
    return "mix" if is_mix(name) else "stock" if row["peer"] else "ours"


def draw(axes: Axes, rows: dict[str, Row]) -> None:
    ours = (row for name, row in rows.items() if not row["peer"] and "calibrate" not in name)
    for kind, curve in (("stock", envelope(rows)), ("ours", ours)):
        axes.plot(
            *zip(*sorted(map(point_of, curve)), strict=True), color=STYLES[kind]["color"], lw=1
        )
    for kind, style in STYLES.items():
        points = {
            name: point_of(row)
            for name, row in rows.items()
            if kind_of(name, row) == kind
            and not name.endswith(VARIANTS)
            and (kind != "stock" or row in envelope(rows))  # the others' labels would collide
        }
        if points:
            axes.scatter(*zip(*points.values(), strict=True), s=24, zorder=2, **style)
        for name, point in points.items():
            to_the_right = kind != "ours" or name.endswith("no-calibrate")
            axes.annotate(
                name,
                point,
                (6 if to_the_right else -6, 0),
                textcoords="offset points",
                ha="left" if to_the_right else "right",
                va="center",
                color=style["color"],
            )
    axes.set(xlabel="Size, MB", yscale="log")
    axes.margins(x=0.4)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 4, 5, 6, 8)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS)
    parser.add_argument(
        "out", type=Path, nargs="?", default=RESULTS.parents[1] / "docs/quality.svg"
    )
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((10, 5), layout="constrained")
    panels = figure.subplots(
        1, len(results), squeeze=False, width_ratios=[len(rows) ** 0.5 for rows in results.values()]
    )[0]
    for axes, (original, rows) in zip(panels, results.items(), strict=True):
        draw(axes, rows)
        axes.set_title(TITLES[original], loc="left")
    panels[0].set_ylabel("Mean KL divergence: lower is better")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(arguments.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
