"""Draws size against KL divergence, from the results of `benchmarks.quality`.

python -m benchmarks.quality_plot [RESULTS] [OUT]
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

ROOT = Path(__file__).parent.parent
STYLES = {
    False: {"label": "localmla", "color": "#1f6fb4", "marker": "o"},
    True: {"label": "llama.cpp", "color": "#d9730d", "marker": "s"},
}
VARIANTS = ("fp8 cache", "GPU's rounding")  # the same weights again, which would crowd the plot
LEFT_OF_POINT = ("Q8_0", "w8a8", "fp8", "int4, calibrated", "int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=ROOT / "benchmarks/quality.json")
    parser.add_argument("out", type=Path, nargs="?", default=ROOT / "docs/quality.svg")
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for peer, style in STYLES.items():
        points = {
            name: (row["bytes"] / 1e6, row["kl_mean"])
            for name, row in rows.items()
            if row["peer"] == peer and not name.endswith(VARIANTS)
        }
        axes.scatter(*zip(*points.values(), strict=True), s=24, zorder=2, **style)
        for name, point in points.items():
            side = (
                {"xytext": (-6, 0), "ha": "right"} if name in LEFT_OF_POINT else {"xytext": (6, 0)}
            )
            axes.annotate(
                name, point, textcoords="offset points", va="center", color=style["color"], **side
            )
    axes.set(xlabel="Size, MB", ylabel="Mean KL divergence", yscale="log", xlim=(650, 1480))
    axes.set_title("Granite 3.1 1B-A400M: lower and further left is better", loc="left")
    ticks = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
    axes.set_yticks(ticks, map(str, ticks))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
