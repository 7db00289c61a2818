"""What each part of Granite adds to the KL divergence in int2, for `localmla/quant/sensitivity.py`.

python -m benchmarks.quality_sensitivity --texts FOLDER --int4 MODEL --int2 MODEL

The second model is of the smallest `--size`: its experts are all int2, and the rest is int4. One
part at a time of the int4 model is replaced by its. The text is apart from the scored one.
"""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.quality import CONTEXT, CPU, open_original, passages_of
from benchmarks.quality_texts import read_texts
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.reader import Checkpoint
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.backends import real_backend
from localmla.quant.evaluation import score_tokens, summarize
from localmla.quant.sensitivity import BANDS, ERRORS
from localmla.quant.steps import weights_in
from localmla.reporting import Reporter

PASSAGES_A_KIND, TOKENS = 3, 256
INT4 = Format("int4", 32)


class Swapped:
    """A model in which some entries are read in another way."""

    mtp_layers = range(0)

    def __init__(
        self,
        model: Checkpoint,
        entries: Collection[Entry],
        format: Format,
        read: Callable[[Entry], Matrix],
    ) -> None:
        self.architecture, self.vector = model.architecture, model.vector
        self._model, self._entries, self._format, self._read = model, set(entries), format, read

    def format(self, entry: Entry) -> Format:
        return self._format if entry in self._entries else self._model.format(entry)

    def matrix(self, entry: Entry) -> Matrix:
        return self._read(entry) if entry in self._entries else self._model.matrix(entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--texts", "--int4", "--int2"):
        parser.add_argument(flag, type=Path, required=True)
    arguments = parser.parse_args()
    original, int4, int2 = (
        open_original("granite"),
        *map(Checkpoint, (arguments.int4, arguments.int2)),
    )
    kinds = read_texts(arguments.texts).values()
    documents = [each for kind in kinds for each in kind.spare[:PASSAGES_A_KIND]]
    passages = [passage[:TOKENS] for passage in passages_of(documents, original)]

    def kl_of(model: Checkpoint | Swapped) -> float:
        backend = real_backend(model, CPU)
        scores = score_tokens(model, original, passages, backend, Reporter(), CONTEXT)
        return summarize(scores, backend).kl_mean

    inventory, usual = original.inventory, kl_of(int4)
    print(f"int4: {usual:.4f}", flush=True)
    for role in ("attention", "embedding"):  # which is the head too
        entries = [entry for entry in inventory if entry.role == role]
        added = kl_of(Swapped(int4, entries, INT4, int2.matrix)) - usual
        print(f"{role} in int4: {added:.4f}", flush=True)
    count = len(original.architecture.layers)
    weights = weights_in(entry for entry in inventory if entry.role == "expert")
    for side in ("gate_up", "down"):
        for band in range(BANDS):
            layers = range(band * count // BANDS, (band + 1) * count // BANDS)
            mlps = [mlp for layer in layers for mlp in inventory.experts(layer)]
            entries = [
                e for mlp in mlps for e in (mlp.gate_up if side == "gate_up" else [mlp.down])
            ]
            added = kl_of(Swapped(int4, entries, int2.format(entries[0]), int2.matrix)) - usual
            added *= weights / weights_in(entries) / (1 - ERRORS["int4"])
            print(f"{side}, layers {layers[0]} to {layers[-1]}: {added:.2f}", flush=True)


if __name__ == "__main__":
    main()
