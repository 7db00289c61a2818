"""Rounds int4, int3 and int2 matrices by what they multiply on some text, a layer at a time.

Each layer sees the text as the calibrated MLPs before it have left it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture, LayerSpec
from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.checkpoint.reader import Checkpoint, WeightSource
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.backends import choose_device, explained_memory, walking_backend
from localmla.quant.built_in import built_in_passages
from localmla.quant.convert import norms_of, relative_error
from localmla.quant.gptq import RESIDUAL_DAMPING, Moments, round_balanced, round_with_feedback
from localmla.quant.mlp_input import MlpInput
from localmla.quant.openings import fragile_openings, listen_to_mixer
from localmla.quant.own_text import write_passages
from localmla.quant.passages import read_passages
from localmla.quant.steps import gains_from_data
from localmla.quant.walk import LayerVisit, Walk, in_batches
from localmla.reporting import Reporter
from localmla.sizes import GIB, MIB

_FEWEST_TOKENS, _TOKENS_AN_EXPERT = 32768, 8192
_RESIDUAL_BYTES = 1 * GIB
_WORKING_BYTES = {"cpu": 512 * MIB, "cuda": 3 * GIB}  # for a batch of experts
_LINEAR_IN_UP = ("silu", "gelu", "gelu_tanh", "relu")


class Result(NamedTuple):
    matrix: Matrix  # on the CPU
    error: float  # relative to the weights that were rounded

    @classmethod
    def of(cls, matrix: Matrix, weights: Tensor) -> "Result":
        return cls(matrix.to(torch.device("cpu")), relative_error([norms_of(matrix, weights)]))


Results = dict[Entry, Result]


def rescales_mlps(checkpoint: Checkpoint, formats: Mapping[Entry, Format]) -> bool:
    """Whether `calibrate` may balance any MLP, which then no longer suits an adapter."""
    return any(
        _are_balanced(spec, formats[mlp.up], formats[mlp.down])
        for layer, spec in enumerate(checkpoint.architecture.layers)
        for mlp in checkpoint.inventory.mlps(layer)
    )


def _are_balanced(spec: LayerSpec, up: Format, down: Format) -> bool:
    """Whether a factor can move from up's rows to down's columns. Only int4 gains by it."""
    return up.element == down.element == "int4" and spec.mlp.activation in _LINEAR_IN_UP


def calibrate(
    checkpoint: Checkpoint,
    formats: Mapping[Entry, Format],
    data: Path | None,
    reporter: Reporter,
    threads: int | None = None,
) -> Iterator[tuple[Entry, Result]]:
    """Yields the matrices that it improves. With no `data`, the model adds to the built-in text."""
    architecture, inventory = checkpoint.architecture, checkpoint.inventory
    by_layer = [
        {
            entry: formats[entry]
            for entry in inventory.layer(layer)
            if gains_from_data(entry, checkpoint.format(entry), formats[entry])
        }
        for layer in range(len(architecture.layers))
    ]
    visits = list(architecture.visits)
    while visits and not by_layer[visits[-1]]:
        visits.pop()
    if not visits:
        reporter.notice("No layer has weights in 4 bits or fewer, so nothing is calibrated.")
        return
    device, encoder = choose_device("auto", reporter), Encoder(checkpoint.tokenizer_folder)
    tokens = token_budget(architecture)
    with explained_memory():
        if data:
            passages = read_passages(data, encoder, architecture, tokens)
        else:
            passages = write_passages(checkpoint, encoder, tokens, device, reporter, threads)
            passages += built_in_passages(encoder, architecture, longer=True)
        if (count := sum(map(len, passages))) < tokens // 4:
            reporter.notice(
                f"The calibration text has {count:,} tokens, and this model can use {tokens:,}. "
                "More text gives a better result."
            )
        backend = walking_backend(checkpoint, device, threads)
        openings = fragile_openings(checkpoint, encoder, tokens, backend, reporter)
        walk = Walk(checkpoint, [*openings, *passages], backend)
        with reporter.task("Calibrating", len(visits)) as advance:
            for number in visits:
                yield from _Layer(LayerVisit(walk, number), by_layer[number]).calibrate()
                by_layer[number] = {}  # a looped layer is rounded at its first visit
                advance(1)


def token_budget(architecture: Architecture) -> int:
    mixture, most = architecture.mixture, _RESIDUAL_BYTES // (4 * architecture.hidden)
    if architecture.layers[0].summing:
        most //= 3  # up to eight sums of each token are held, so this takes under 3 GiB
    elif streams := architecture.streams:
        most = 3 * most // (streams.count + 2)  # likewise, with the mix of them and its copy
    for_experts = _TOKENS_AN_EXPERT * mixture.experts // mixture.top_k if mixture else 0
    return min(max(_FEWEST_TOKENS, for_experts), most, 4 * _FEWEST_TOKENS)


class _Layer:
    def __init__(self, visit: LayerVisit, formats: Mapping[Entry, Format]) -> None:
        self._visit, self._formats = visit, formats
        self._source, self._residual = visit.walk.source, visit.walk.residual
        self._device = self._residual.device

    def calibrate(self) -> Iterator[tuple[Entry, Result]]:
        visit, source = self._visit, self._source
        yield from self._mixer().items()
        if routing := visit.route():
            most = _WORKING_BYTES[self._device.type] // _working_bytes(visit.experts[0])
            for held in in_batches(range(len(visit.experts)), most):
                mlps = [visit.experts[number] for number in held]
                results = self._mlps(mlps, [MlpInput.of_expert(visit, routing, n) for n in held])
                visit.run_experts(_Overlay(source, self._formats, results), held, routing)
                yield from results.items()
        results = self._mlps([visit.dense], [MlpInput.of_dense(visit)]) if visit.dense else {}
        visit.finish(_Overlay(source, self._formats, results))
        yield from results.items()

    def _mixer(self) -> Results:
        visit = self._visit
        stacks = [s for s in visit.inventory.mixer_products(visit.number) if self._rounds(s)]
        moments = {s[0]: Moments(s[0].shape[1], RESIDUAL_DAMPING, self._device) for s in stacks}
        listen_to_mixer(visit, list(moments), lambda entry, x: moments[entry].add(x))
        results: Results = {}
        for stack in stacks:
            results |= self._round([stack], moments[stack[0]].evidence()[None])
        return results

    def _mlps(self, mlps: Sequence[MlpEntries], inputs: Sequence[MlpInput]) -> Results:
        results: Results = {}
        if any(self._rounds(mlp.gate_up) for mlp in mlps):
            evidence = torch.stack([each.moments(self._device).evidence() for each in inputs])
            results |= self._round([mlp.gate_up for mlp in mlps], evidence)
        if any(self._rounds([mlp.down]) for mlp in mlps):
            units = slice(0, mlps[0].down.shape[1])
            evidence = torch.stack(
                [
                    each.hidden_moments(self._weights(mlp.gate_up), units).evidence()
                    for mlp, each in zip(mlps, inputs, strict=True)
                ]
            )
            if self._may_balance(mlps, inputs[0]):
                results |= self._round_balanced(mlps, evidence, results)
            else:
                results |= self._round([[mlp.down] for mlp in mlps], evidence)
        return results

    def _rounds(self, stack: Sequence[Entry]) -> bool:
        return any(entry in self._formats for entry in stack)

    def _may_balance(self, mlps: Sequence[MlpEntries], inputs: MlpInput) -> bool:
        (up, down), *others = {tuple(map(self._formats.get, (m.up, m.down))) for m in mlps}
        if others or not up or not down or inputs.bias is not None:
            return False
        return _are_balanced(inputs.spec, up, down)

    def _round_balanced(
        self, mlps: Sequence[MlpEntries], evidence: Tensor, of_gate_up: Results
    ) -> Results:
        """The down matrices, and the up matrices with the scales that go with them."""
        weights = torch.stack([self._weights([mlp.down]) for mlp in mlps])
        downs, factors = round_balanced(weights, evidence, self._formats[mlps[0].down])
        results = {}
        for mlp, down, wanted, own in zip(mlps, downs, weights, factors.cpu(), strict=True):
            up, error = of_gate_up[mlp.up]
            assert up.scales is not None
            scales = (up.scales / own[:, None]).to(up.scales.dtype)
            results[mlp.up] = Result(Matrix(up.codes, scales, up.format), error)
            results[mlp.down] = Result.of(down, wanted)
        return results

    def _round(self, stacks: Sequence[Sequence[Entry]], evidence: Tensor) -> Results:
        """A stack's entries share their input. Those with one format are rounded as one matrix."""
        batches: dict[tuple[Format, int], dict[int, list[Entry]]] = {}  # by format and rows
        for number, stack in enumerate(stacks):
            for format in dict.fromkeys(filter(None, map(self._formats.get, stack))):
                alike = [entry for entry in stack if self._formats.get(entry) == format]
                batches.setdefault((format, sum(e.shape[0] for e in alike)), {})[number] = alike
        results = {}
        for (format, _), batch in batches.items():
            weights = torch.stack([self._weights(alike) for alike in batch.values()])
            only_batch = len(batches) == 1 and len(batch) == len(stacks)
            expendable = evidence if only_batch else evidence[list(batch)]  # rounding uses it up
            rounded = round_with_feedback(weights, expendable, format)
            for alike, matrix, wanted in zip(batch.values(), rounded, weights, strict=True):
                row = 0
                for entry in alike:
                    rows = slice(row, row := row + entry.shape[0])
                    results[entry] = Result.of(matrix[rows], wanted[rows])
        return results

    def _weights(self, stack: Sequence[Entry]) -> Tensor:
        return torch.cat([self._source.matrix(entry).to(self._device).expand() for entry in stack])


class _Overlay:
    """A source in which some entries have new formats, and a batch of them new matrices."""

    mtp_layers = range(0)

    def __init__(
        self, source: WeightSource, formats: Mapping[Entry, Format], results: Results
    ) -> None:
        self.architecture, self.vector = source.architecture, source.vector
        self._source, self._formats, self._results = source, formats, results

    def format(self, entry: Entry) -> Format:
        return self._formats.get(entry) or self._source.format(entry)

    def matrix(self, entry: Entry) -> Matrix:
        return self._results[entry].matrix if entry in self._formats else self._source.matrix(entry)


def _working_bytes(mlp: MlpEntries) -> int:
    """Four copies each of the largest Hessian, and of gate and up, in float32."""
    return 4 * 4 * (max(mlp.up.shape) ** 2 + 2 * math.prod(mlp.up.shape))
