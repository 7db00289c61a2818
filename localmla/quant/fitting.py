"""One pass of GPTQ over a layer's matrices, in pieces that bound its memory at any size."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.checkpoint.reader import WeightSource
from localmla.engine.kernels.weights import Routing
from localmla.formats.format import GROUP_SIZES, Format
from localmla.formats.matrix import Matrix
from localmla.quant.convert import Converter, check_finite, norms_of, relative_error
from localmla.quant.gptq import RESIDUAL_DAMPING, Feedback, Moments, as_matrices
from localmla.quant.mlp_input import MlpInput
from localmla.quant.openings import listen_to_mixer
from localmla.quant.steps import Step, gains_from_data, weights_in
from localmla.quant.walk import LayerVisit
from localmla.sizes import ceil_div, round_up

_MOST_COLUMNS = 2048  # that pass errors to each other. The cost for a weight grows with them
_PIECE_WEIGHTS = {"cpu": 2**22, "cuda": 3 * 2**22}
_BATCH_WEIGHTS = {"cpu": 2**21, "cuda": 2**24}  # small experts share the launches of their kernels
# An expert with few tokens leans on the moments of the whole layer's input. This is their weight
# with no tokens, which halves at one token a column. It was chosen on Granite.
_SHARED = 2.0

Batch = Mapping[int | None, MlpEntries]  # MLPs of one shape and the same formats, by expert
Put = Callable[[Entry, Matrix, int], None]  # takes a piece of a matrix, and its first row


class LayerFit:
    def __init__(
        self,
        source: WeightSource,
        formats: Mapping[Entry, Format],
        converter: Converter,
        visit: LayerVisit,
        routing: Routing | None,
    ) -> None:
        self._source, self._formats, self._converter = source, formats, converter
        self._visit, self._routing, self._device = visit, routing, converter.device
        _load_linear_algebra(self._device)
        self._shared: dict[int, Tensor] = {}  # by the first of some columns
        if routing:
            inputs = MlpInput.of_all_experts(visit)

            def correlations(columns: slice) -> tuple[int, Tensor]:
                evidence = inputs.moments(self._device, columns).evidence()
                return columns.start, evidence.div_(evidence.diagonal().mean().clamp(min=1e-30))

            self._shared = dict(converter.each(correlations, _blocks(inputs.x.shape[1])))

    def round(self, step: Step, put: Put) -> Iterator[tuple[Entry, float]]:
        """Yields each entry's relative error, once it is put."""
        batches = list(self._batches(step))
        for errors in self._converter.map(lambda b: self._round(b, put), batches, self._bytes):
            yield from errors.items()

    def _batches(self, step: Step) -> Iterator[Batch]:
        def kind(number: int | None) -> object:
            return [(e.shape, self._formats[e], self._gains(e)) for e in step.mlps[number]]

        for _, alike in itertools.groupby(step.mlps, kind):
            numbers = list(alike)
            size = max(1, _BATCH_WEIGHTS[self._device.type] // weights_in(step.mlps[numbers[0]]))
            for first in range(0, len(numbers), size):
                yield {number: step.mlps[number] for number in numbers[first : first + size]}

    def _gains(self, entry: Entry) -> bool:
        return gains_from_data(entry, self._source.format(entry), self._formats[entry])

    def _bytes(self, batch: Batch) -> int:
        """Its source, and the factors of its Hessians. Pieces are bounded by the threads."""
        entries = [entry for mlp in batch.values() for entry in mlp]
        factors = sum(_factor_bytes(side) for mlp in batch.values() for side in mlp.up.shape)
        return factors + sum(self._source.format(e).stored_bytes(*e.shape) for e in entries)

    def _round(self, batch: Batch, put: Put) -> dict[Entry, float]:
        mlps, inputs = list(batch.values()), [self._input(number) for number in batch]
        originals = {entry: self._source.matrix(entry) for mlp in mlps for entry in mlp}
        for entry, original in originals.items():
            if not original.format.quantized:  # the reader has checked a packed one
                check_finite(entry, original.codes)
        stacks = _Stacks(originals, self._converter, put)

        def of_inputs(place: int, columns: slice) -> Tensor:
            evidence = inputs[place].moments(self._device, columns).evidence()
            if mlps[place].up.role == "expert":
                fading = 1 + len(inputs[place].rows) / len(evidence)
                evidence.add_(self._shared[columns.start], alpha=_SHARED / fading)
            return evidence

        def of_hidden(place: int, units: slice) -> Tensor:
            gate_up = stacks.weights(mlps[place].gate_up, units)
            return inputs[place].hidden_moments(gate_up, units).evidence()

        errors: dict[Entry, float] = {}
        for format in dict.fromkeys(self._formats[e] for e in mlps[0].gate_up if self._gains(e)):
            alike = [
                [e for e in mlp.gate_up if self._gains(e) and self._formats[e] == format]
                for mlp in mlps
            ]
            errors |= stacks.round(alike, format, of_inputs)
        if self._gains(down := mlps[0].down):
            errors |= stacks.round([[mlp.down] for mlp in mlps], self._formats[down], of_hidden)
        for entry in originals.keys() - errors.keys():
            errors[entry] = self._converter.convert(
                entry, originals[entry], self._formats[entry], functools.partial(put, entry)
            )
        return errors

    def _input(self, expert: int | None) -> MlpInput:
        if expert is None:
            return MlpInput.of_dense(self._visit)
        assert self._routing
        return MlpInput.of_expert(self._visit, self._routing, expert)


class MixerFit:
    """For some of a mixer's matrices. The visit has them rounded without data, and is used up."""

    def __init__(
        self,
        source: WeightSource,
        formats: Mapping[Entry, Format],
        converter: Converter,
        visit: LayerVisit,
    ) -> None:
        self._source, self._formats, self._converter = source, formats, converter
        self._visit = visit
        _load_linear_algebra(converter.device)

    def round(self, step: Step, put: Put) -> Iterator[tuple[Entry, float]]:
        """Yields each entry's relative error, once it is put."""
        products = self._visit.inventory.mixer_products(self._visit.number)
        stacks = [stack for stack in products if any(entry in step.entries for entry in stack)]
        moments = self._moments([stack[0] for stack in stacks])
        of_inputs = {entry: moments[stack[0]] for stack in stacks for entry in stack}

        def round_one(entry: Entry) -> dict[Entry, float]:
            return _Stacks({entry: self._source.matrix(entry)}, self._converter, put).round(
                [[entry]],
                self._formats[entry],
                lambda _, columns: of_inputs[entry][columns.start].evidence(),
            )

        for errors in self._converter.map(round_one, step.entries, self._bytes):
            yield from errors.items()

    def _bytes(self, entry: Entry) -> int:
        return _factor_bytes(entry.shape[1]) + self._source.format(entry).stored_bytes(*entry.shape)

    def _moments(self, entries: Sequence[Entry]) -> dict[Entry, dict[int, Moments]]:
        """Of each entry's inputs, by the first of some columns."""
        device = self._converter.device
        moments = {
            entry: {
                block.start: Moments(block.stop - block.start, RESIDUAL_DAMPING, device)
                for block in _blocks(entry.shape[1])
            }
            for entry in entries
        }

        def add(entry: Entry, inputs: Tensor) -> None:
            def add_block(columns: slice) -> None:
                moments[entry][columns.start].add(inputs[:, columns].to(device))

            self._converter.each(add_block, _blocks(entry.shape[1]))

        listen_to_mixer(self._visit, entries, add)
        return moments


class _Stacks:
    """A stack is some matrices of one shape that read one input. Several are rounded at once."""

    def __init__(self, originals: Mapping[Entry, Matrix], converter: Converter, put: Put) -> None:
        self._originals, self._converter, self._put = originals, converter, put

    def weights(self, stack: Sequence[Entry], rows: slice) -> Tensor:
        """The same rows of each matrix."""
        device = self._converter.device
        return torch.cat([self._originals[entry][rows].to(device).expand() for entry in stack])

    def round(
        self,
        stacks: Sequence[Sequence[Entry]],
        format: Format,
        evidence_of: Callable[[int, slice], Tensor],
    ) -> dict[Entry, float]:
        """`evidence_of` takes a stack's place among them, and some of its columns."""
        converter, entries = self._converter, [entry for stack in stacks for entry in stack]
        height, width = entries[0].shape
        importance = torch.stack(
            [converter.importance([self._originals[e] for e in stack], format) for stack in stacks]
        ).to(converter.device)

        def prepare(columns: slice) -> tuple[slice, Feedback]:
            evidence = torch.stack([evidence_of(place, columns) for place in range(len(stacks))])
            return columns, Feedback(evidence, importance[:, columns], format)

        feedbacks = converter.each(prepare, _blocks(width))

        def round_rows(rows: slice) -> list[list[float]]:
            weights = self.weights(entries, rows).view(len(stacks), -1, width)
            blocks = [feedback.round(weights[..., columns]) for columns, feedback in feedbacks]
            codes, scales = (
                torch.cat(parts, 2).view(len(entries), rows.stop - rows.start, -1)
                for parts in zip(*blocks, strict=True)
            )
            pieces = as_matrices(codes, scales, format)
            for entry, piece in zip(entries, pieces, strict=True):
                self._put(entry, piece, rows.start)
            return list(map(norms_of, pieces, weights.view(codes.shape)))

        most = max(1, _PIECE_WEIGHTS[converter.device.type] // (len(entries) * width))
        norms = converter.each(round_rows, _even_slices(height, most, 1))
        return dict(zip(entries, map(relative_error, zip(*norms, strict=True)), strict=True))


def _load_linear_algebra(device: torch.device) -> None:
    """torch loads CUDA's at its first use, and fails if two threads race there."""
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))


def _factor_bytes(columns: int) -> int:
    return 4 * columns * min(columns, _MOST_COLUMNS)


def _blocks(columns: int) -> list[slice]:
    return _even_slices(columns, _MOST_COLUMNS, max(GROUP_SIZES))


def _even_slices(length: int, most: int, multiple: int) -> list[slice]:
    step = round_up(ceil_div(length, ceil_div(length, most)), multiple)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
