"""Prints the results of `benchmarks.quality`, with 95% confidence intervals.

python -m benchmarks.quality_table [RESULTS]

The intervals are a bootstrap's: passages are drawn again within each kind of text, the same ones
for every row, so that a ratio is of pairs.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
RESULTS = Path(__file__).with_name("quality.json")
_DRAWS = 10_000


def resampled_kl(row: Row) -> np.ndarray:
    """The mean KL in each draw."""
    random = np.random.default_rng(0)
    kinds = map(np.array, row["passages"].values())
    drawn = [kind[random.integers(len(kind), size=(_DRAWS, len(kind)))] for kind in kinds]
    tokens, kl = np.concatenate(drawn, 1).T
    return np.average(kl, 0, tokens)


def is_mix(name: str) -> bool:
    """Whether a peer's file spares attention, as `IQ2_M + Q8_0` does."""
    return " + " in name


def envelope(rows: dict[str, Row]) -> list[Row]:
    """The peer's stock files that no smaller one beats, from small to large."""
    stock = (row for name, row in rows.items() if row["peer"] and not is_mix(name))
    best: list[Row] = []
    for row in sorted(stock, key=lambda row: (row["bytes"], row["kl_mean"])):
        if not best or row["kl_mean"] < best[-1]["kl_mean"]:
            best.append(row)
    return best


def over_envelope(row: Row, rows: dict[str, Row]) -> tuple[float, np.ndarray] | None:
    """Its KL over the envelope's at its size, with KL on a log scale; and that in each draw.

    A row that is up to 2% smaller than all of the peer's files is held against the smallest.
    """
    for small, large in itertools.pairwise(envelope(rows)):
        if 0.98 * small["bytes"] <= row["bytes"] <= large["bytes"]:
            share = max(0, row["bytes"] - small["bytes"]) / (large["bytes"] - small["bytes"])
            ours, left, right = (
                np.append(each["kl_mean"], resampled_kl(each)) for each in (row, small, large)
            )
            ratios = ours / (left ** (1 - share) * right**share)
            return float(ratios[0]), ratios[1:]
    return None


def _with_interval(value: float, draws: np.ndarray, digits: int) -> str:
    low, high = np.quantile(draws, (0.025, 0.975))
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _line(name: str, rows: dict[str, Row]) -> str:
    row = rows[name]
    ratio = None if row["peer"] else over_envelope(row, rows)
    kinds = (np.array(kind).T for kind in row["passages"].values())
    cells = (
        f"llama.cpp {name}" if row["peer"] else f"`{name}`",
        f"{row['bytes'] / 1e6:,.0f} MB",
        _with_interval(row["kl_mean"], resampled_kl(row), 4),
        _with_interval(*ratio, 2) if ratio else "",
        f"{row['top_token_agreement']:.1%}",
        f"{row['perplexity']:.3f}",
        ", ".join(f"{np.average(kl, 0, tokens):.3f}" for tokens, kl in kinds),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS)
    for original, rows in json.loads(parser.parse_args().results.read_text()).items():
        any_row = next(iter(rows.values()))
        print(
            f"\n{original}: {any_row['tokens']:,} tokens, "
            f"perplexity {any_row['original_perplexity']:.3f}\n\n"
            "| Weights | Size | KL | Over llama.cpp's | Same top token | Perplexity "
            f"| KL on {', '.join(any_row['passages'])} |\n" + "|---" * 7 + "|"
        )
        for name in sorted(rows, key=lambda name: (rows[name]["peer"], -rows[name]["kl_mean"])):
            print(_line(name, rows))


if __name__ == "__main__":
    main()
