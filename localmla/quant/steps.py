"""The order in which a checkpoint's tensors are written. Each step ends with a commit."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import Span
from localmla.formats.format import Format
from localmla.quant.job import main_span
from localmla.quant.recipe import FITTED

_Item = TypeVar("_Item")

_STEP_WEIGHTS = 2**29  # the most work that a kill undoes. Their source stays on disk meanwhile


class Step(NamedTuple):
    entries: list[Entry]
    layer: int | None = None  # if they are fitted to the text
    # Their MLPs by expert, where None is the dense one. With no MLP they are the mixer's.
    mlps: Mapping[int | None, MlpEntries] = {}

    @property
    def is_fitted(self) -> bool:
        return self.layer is not None


def gains_from_data(entry: Entry, stored: Format, wanted: Format) -> bool:
    """At 8 bits there is next to nothing to gain, and nf4 is bitsandbytes' to make."""
    if entry.role == "attention" and stored.ordered:  # the loader may reorder its inputs
        return False
    return wanted.element in FITTED and wanted != stored and not (wanted.zeros or wanted.ordered)


def in_file_order(checkpoint: Checkpoint, entries: Iterable[Entry]) -> list[Step]:
    """The end of a file ends a step."""
    places = {entry: _place(checkpoint, entry) for entry in entries}
    by_file = itertools.groupby(sorted(places, key=places.__getitem__), lambda e: places[e].file)
    return [
        Step(run) for _, some in by_file for run in _runs(some, lambda entry: weights_in([entry]))
    ]


def in_layer_order(checkpoint: Checkpoint, formats: Mapping[Entry, Format]) -> list[Step]:
    """Fitted matrices follow all that makes their input. Empty if none would gain from that."""

    def gains(entry: Entry) -> bool:
        return gains_from_data(entry, checkpoint.format(entry), formats[entry])

    inventory, steps = checkpoint.inventory, []
    waiting = [inventory.embedding, *inventory.outer_summing]
    for layer in dict.fromkeys(checkpoint.architecture.visits):
        mlps = {
            number: mlp
            for number, mlp in (
                (None, inventory.dense_mlp(layer)),
                *enumerate(inventory.experts(layer)),
            )
            if mlp and any(map(gains, mlp))
        }
        mixer = [entry for stack in inventory.mixer_products(layer) for entry in stack]
        mixer = list(filter(gains, mixer))
        fitted = {*mixer, *(entry for mlp in mlps.values() for entry in mlp)}
        waiting += (entry for entry in inventory.layer(layer) if entry not in fitted)
        if fitted:
            steps += in_file_order(checkpoint, waiting)
            steps += [Step(mixer, layer)] if mixer else []
            steps += _fitting(checkpoint, layer, mlps)
            waiting = []
    if not steps:
        return []
    # The head, its norm, MTP layers and any last layers that are left go to the nearer end.
    start = _place(checkpoint, next(step for step in steps if step.is_fitted).entries[0])
    left = formats.keys() - {entry for step in steps for entry in step.entries}
    rest = [entry for entry in formats if entry in left]
    before = in_file_order(checkpoint, (e for e in rest if _place(checkpoint, e) < start))
    after = in_file_order(checkpoint, (e for e in rest if _place(checkpoint, e) >= start))
    return [*before, *steps, *after]


def weights_in(entries: Iterable[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def _fitting(
    checkpoint: Checkpoint, layer: int, mlps: Mapping[int | None, MlpEntries]
) -> Iterator[Step]:
    numbers = sorted(mlps, key=lambda number: _place(checkpoint, mlps[number].up))
    for run in _runs(numbers, lambda number: weights_in(mlps[number])):
        some = {number: mlps[number] for number in run}
        yield Step([entry for mlp in some.values() for entry in mlp], layer, some)


def _runs(items: Iterable[_Item], weights_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    run: list[_Item] = []
    weights = 0
    for item in items:
        run.append(item)
        if (weights := weights + weights_of(item)) >= _STEP_WEIGHTS:
            yield run
            run, weights = [], 0
    if run:
        yield run


def _place(checkpoint: Checkpoint, entry: Entry) -> Span:
    return main_span(checkpoint.spans_of(entry))
