"""Builds a decoder from a source of weights, each tensor copied once to where it will stay."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from localmla.checkpoint.architecture import LatentAttention
from localmla.checkpoint.config import MAX_EXPERTS
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.layouts import joined, mlp_layouts, presorted
from localmla.checkpoint.reader import WeightSource
from localmla.engine.kernels.weights import (
    FeedForward,
    GroupedHeads,
    LatentHeads,
    Mlps,
    Norm,
    Router,
)
from localmla.engine.model.decoder import Attention, Decoder, GroupedBlock, LatentBlock, Layer
from localmla.engine.model.mtp import PredictionLayer
from localmla.errors import ModelError
from localmla.formats.format import Layout
from localmla.formats.matrix import Matrix
from localmla.platform.allocation import Arena


class Loader:
    """Each layer's first `resident` experts go into `main`, and the next `spilled` into `spill`.

    `front` is another arena for so many of the first layers, and `lookup` one for the embedding.
    """

    def __init__(
        self,
        source: WeightSource,
        main: Arena,
        spill: Arena,
        resident: int,
        spilled: int = MAX_EXPERTS,
        front: tuple[Arena, int] | None = None,
        lookup: Arena | None = None,
    ) -> None:
        self.source = source
        self.architecture = source.architecture
        self.inventory = Inventory(source.architecture)
        self.main = main
        self.spill = spill
        self.resident = resident
        self.spilled = spilled
        self.front = front
        self.lookup = lookup or main

    def load(self, threads: int, on_layer: Callable[[], None]) -> Decoder:
        outer, layers = self.outer(), []
        with ThreadPoolExecutor(threads) as pool:
            for layer in pool.map(self.layer, range(self.architecture.layers)):
                layers.append(layer)
                on_layer()
        return dataclasses.replace(outer, layers=tuple(layers))

    def outer(self) -> Decoder:
        """With no layers."""
        architecture, inventory = self.architecture, self.inventory
        embedding = self._matrix(inventory.embedding, arena=self.lookup)
        head = embedding if architecture.tied_head else self._matrix(inventory.head)
        scaled = self._vector(inventory.final_norm) * architecture.logit_scale
        return Decoder(architecture, embedding, (), Norm(scaled, architecture.norm_eps), head)

    def layer(self, number: int) -> Layer:
        architecture, inventory = self.architecture, self.inventory
        if self.front and number < self.front[1]:
            return Loader(self.source, self.front[0], self.spill, 0, self.spilled).layer(number)
        attention_norm, mlp_norm = map(self._norm, inventory.norms(number))
        entries = inventory.attention(number)
        dense, experts = inventory.dense_mlp(number), inventory.experts(number)
        held = range(len(experts))[: self.resident]
        spilled = range(self.resident, len(experts))[: self.spilled]
        return Layer(
            attention=self._attention(attention_norm, entries),
            attention_output=self._matrix(entries["o_proj"]),
            router=self._router(*inventory.router(number)) if experts else None,
            feed_forward=FeedForward(
                mlp_norm,
                architecture.activation,
                architecture.residual_scale,
                dense=self.mlps([dense], range(1), self.main) if dense else None,
                experts=self.mlps(experts, held, self.main) if held else None,
            ),
            offloaded=self.mlps(experts, spilled, self.spill) if spilled else None,
        )

    def prediction_layer(self) -> PredictionLayer:
        number = self.source.prediction_layers[0]
        parts = self.inventory.prediction_parts(number)
        return PredictionLayer(
            token_norm=self._norm(parts["enorm"]),
            state_norm=self._norm(parts["hnorm"]),
            mixer=self._matrix(parts["eh_proj"]),
            layer=self.layer(number),
            final_norm=self._norm(parts["shared_head.norm"]),
        )

    def _attention(self, norm: Norm, entries: dict[str, Entry]) -> Attention:
        spec = self.architecture.attention
        if not isinstance(spec, LatentAttention):
            inputs = self._matrix(entries["q_proj"], entries["k_proj"], entries["v_proj"])
            norms = [self._norm(entries[n]) if n in entries else None for n in ("q_norm", "k_norm")]
            return GroupedBlock(norm, inputs, GroupedHeads(spec, *norms))
        query, query_up = entries.get("q_proj") or entries["q_a_proj"], None
        if spec.query_rank:
            query_norm = self._norm(entries["q_a_layernorm"], spec.latent_eps)
            query_up = self._matrix(entries["q_b_proj"]), query_norm
        latent_norm = self._norm(entries["kv_a_layernorm"], spec.latent_eps)
        inputs = self._matrix(query, entries["kv_a_proj_with_mqa"])
        kv_up = self._blank(presorted(entries["kv_b_proj"], self.source.format), self.main)
        if (order := self._fill(kv_up, [entries["kv_b_proj"]])) is not None:
            _sort_rows(inputs, query.shape[0], order)
            latent_norm.weight.copy_(latent_norm.weight[order])
        return LatentBlock(norm, inputs, query_up, LatentHeads(spec, latent_norm, kv_up))

    def _router(self, matrix: Entry, bias: Entry | None = None) -> Router:
        mixture = self.architecture.mixture
        assert mixture
        usage = torch.zeros(mixture.experts, dtype=torch.int64, device=self.main.device)
        return Router(mixture, self._matrix(matrix), self._vector(bias) if bias else None, usage)

    def fill_mlp(self, mlps: Mlps, slot: int, entries: MlpEntries) -> None:
        gate_up, down = mlps.matrices(slot)
        self._fill(gate_up, entries[:2])
        if (order := self._fill(down, entries[2:])) is not None:
            for first in (0, mlps.width):
                _sort_rows(gate_up, first, order)

    def mlps(self, every: list[MlpEntries], held: range, arena: Arena) -> Mlps:
        gate_up, down = mlp_layouts(every[0], self.source.format)
        memory = arena.take(len(held) * (gate_up.nbytes + down.nbytes)).view(len(held), -1)
        slots = tuple(held.index(i) if i in held else None for i in range(len(every)))
        mlps = Mlps(gate_up, down, memory, slots, Mlps.table(memory, slots))
        for slot, number in enumerate(held):
            self.fill_mlp(mlps, slot, every[number])
        return mlps

    def _matrix(self, *entries: Entry, arena: Arena | None = None) -> Matrix:
        """The entries' rows, one below the other."""
        matrix = self._blank(joined(entries, self.source.format), arena or self.main)
        self._fill(matrix, entries)
        return matrix

    def _blank(self, layout: Layout, arena: Arena) -> Matrix:
        return Matrix.over(arena.take(layout.nbytes), layout)

    def _fill(self, matrix: Matrix, entries: Sequence[Entry]) -> Tensor | None:
        """Returns the order that the stored columns have, if any."""
        row = 0
        for entry in entries:
            stored = self.source.matrix(entry)
            if stored.format.band % matrix.format.band == 0:
                stored = stored.in_bands(matrix.format.band)
            if stored.format._replace(ordered=matrix.format.ordered) != matrix.format:
                raise ModelError(
                    f"{entry.name} is not stored like the matrices that it is multiplied with. "
                    "Quantize the original model with `localmla quantize`."
                )
            matrix[row : row + entry.shape[0]].copy_(stored)
            row += entry.shape[0]
        return stored.order

    def _norm(self, entry: Entry, eps: float | None = None) -> Norm:
        return Norm(self._vector(entry), eps or self.architecture.norm_eps)

    def _vector(self, entry: Entry) -> Tensor:
        return self.source.vector(entry).to(self.main.device, torch.float32, copy=True)


def _sort_rows(matrix: Matrix, first: int, order: Tensor) -> None:
    """Those from `first` on, so that their outputs come in the order of the next matrix."""
    if matrix.format.band > 1:
        raise ModelError(
            "This model mixes block fp8 with reordered columns. Quantize it again with "
            "`localmla quantize --scheme int4`."
        )
    rows = matrix[first : first + len(order)]
    rows.copy_(rows[order.to(matrix.codes.device)])
