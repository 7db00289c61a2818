"""Compares tiny models with transformers in float32, past their indexers' published budgets.

python -m benchmarks.budgets [SHAPE ...] [--tokens 3000]

Rounding decides between two keys whose scores all but tie. So transformers also runs with
localmla's choices. It fails unless every token then agrees, and each choice is transformers' own
but for such ties.
"""

import argparse
import collections
import random
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.kernels.batch import Selection
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.engines import eager_copy
from tests.support.published import SHAPES
from tests.support.tiny import logits_of, tiny, write_model

FAMILIES = "qwen3.8-flash-next", "v3.2", "glm-5.2", "v4-flash", "glm-5.3-flash"
BOUND = 1e-4  # of a token's error
TIE = 1e-5  # of the lead of a key that is left out, over the largest score of its token


def logits_and_choices(folder: Path, tokens: list[int]) -> tuple[Tensor, list[Tensor]]:
    """Each indexer's choices are `[tokens, budget]`."""
    options = Options("cpu", 1, context=len(tokens) + 1, speculate="off")
    runner = eager_copy(start_engine(Checkpoint(folder), options, Reporter()).runner)
    kernels, chunks = runner.model.kernels, collections.defaultdict(list)
    select_keys = kernels.select_keys

    def noted(queries: Tensor, weights: Any, heads: Any, *others: Any) -> Selection:
        selection = select_keys(queries, weights, heads, *others)
        chunks[id(heads)].append(selection.keys.long())
        return selection

    with mock.patch.object(kernels, "select_keys", noted):
        return Engine(runner).logits(tokens), [torch.cat(each) for each in chunks.values()]


def with_choices(model: Any, tokens: list[int], choices: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The logits, and for each choice that is not transformers', the lead that it ignores."""
    left, leads = iter(choices), []

    def given(scores: Tensor, budget: int) -> Tensor:
        keys, own = next(left), scores[0]
        is_real = torch.arange(budget) < own.isfinite().sum(1, keepdim=True)
        keys = keys.where(is_real, keys[:, :1])
        lead = own.scatter(1, keys, -torch.inf).amax(1) - own.gather(1, keys).amin(1)
        leads.append((lead / own.nan_to_num(neginf=0).abs().amax(1))[lead > 0])
        return keys.where(is_real, -1)[None]

    with mock.patch.object(sys.modules[type(model).__module__], "select_topk_indices", given):
        return logits_of(model, tokens), torch.cat(leads)


def errors(logits: Tensor, expected: Tensor) -> Tensor:
    return torch.linalg.vector_norm(logits - expected, dim=1) / expected.norm(dim=1)


def agrees(shape: str, count: int, folder: Path) -> bool:
    published = {k: v for k, v in SHAPES[shape].items() if k in ("index_topk", "indexer_budget")}
    model = write_model(folder, tiny(shape, **published))
    tokens = random.Random(0).choices(range(261), k=count)
    logits, choices = logits_and_choices(folder, tokens)
    forced, leads = with_choices(model, tokens, choices)
    beyond = int((errors(logits, logits_of(model, tokens)) > BOUND).sum())
    worst, lead = float(errors(logits, forced).max()), max(leads.tolist(), default=0.0)
    print(f"| {shape} | {beyond} | {len(leads)} | {lead:.0e} | {worst:.0e} |", flush=True)
    return worst < BOUND and lead < TIE


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(FAMILIES)}")
    parser.add_argument("--tokens", type=int, default=3000, help="more than 2,052")
    options, failed = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Shape | Tokens past 1e-4 | Other choices | Largest lead | Worst with our choices |")
    for shape in options.shapes or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            if not agrees(shape, options.tokens, Path(scratch)):
                failed.append(shape)
    if failed:
        raise SystemExit(f"These differ by more than ties explain: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
