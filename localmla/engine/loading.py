"""Builds a decoder from a source of weights, each tensor copied once to where it will stay."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from localmla.checkpoint.architecture import LatentAttention
from localmla.checkpoint.config import MAX_EXPERTS
from localmla.checkpoint.formats import Layout
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.matrix import Matrix
from localmla.checkpoint.reader import WeightSource
from localmla.engine.decoder import Attention, Decoder, GroupedBlock, LatentBlock, Layer
from localmla.engine.memory import Arena
from localmla.engine.weights import FeedForward, GroupedHeads, LatentHeads, Mlps, Norm, Router
from localmla.errors import ModelError


class Loader:
    """Each layer's first `resident` experts go into `main`, and the next `spilled` into `spill`.

    `front` is another arena for so many of the first layers.
    """

    def __init__(
        self,
        source: WeightSource,
        main: Arena,
        spill: Arena,
        resident: int,
        spilled: int = MAX_EXPERTS,
        front: tuple[Arena, int] | None = None,
    ) -> None:
        self.source = source
        self.architecture = source.architecture
        self.inventory = Inventory(source.architecture)
        self.main = main
        self.spill = spill
        self.resident = resident
        self.spilled = spilled
        self.front = front

    def load(self, threads: int, on_layer: Callable[[], None]) -> Decoder:
        architecture, inventory = self.architecture, self.inventory
        embedding = self._matrix(inventory.embedding)
        head = embedding if architecture.tied_head else self._matrix(inventory.head)
        scaled = self._vector(inventory.final_norm) * architecture.logit_scale
        layers = []
        with ThreadPoolExecutor(threads) as pool:
            for layer in pool.map(self._layer, range(architecture.layers)):
                layers.append(layer)
                on_layer()
        final_norm = Norm(scaled, architecture.norm_eps)
        return Decoder(architecture, embedding, tuple(layers), final_norm, head)

    def _layer(self, number: int) -> Layer:
        architecture, inventory = self.architecture, self.inventory
        if self.front and number < self.front[1]:
            return Loader(self.source, self.front[0], self.spill, 0, self.spilled)._layer(number)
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
                dense=self._mlps([dense], range(1), self.main) if dense else None,
                experts=self._mlps(experts, held, self.main) if held else None,
            ),
            spilled=self._mlps(experts, spilled, self.spill) if spilled else None,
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
        heads = LatentHeads(spec, latent_norm, self._matrix(entries["kv_b_proj"]))
        inputs = self._matrix(query, entries["kv_a_proj_with_mqa"])
        return LatentBlock(norm, inputs, query_up, heads)

    def _router(self, matrix: Entry, bias: Entry | None = None) -> Router:
        mixture = self.architecture.mixture
        assert mixture
        usage = torch.zeros(mixture.experts, dtype=torch.int64, device=self.main.device)
        return Router(mixture, self._matrix(matrix), self._vector(bias) if bias else None, usage)

    def blank_mlps(self, every: list[MlpEntries], held: range, arena: Arena) -> Mlps:
        gate_up, down = self._layout(every[0][:2]), self._layout(every[0][2:])
        memory = arena.take(len(held) * (gate_up.nbytes + down.nbytes)).view(len(held), -1)
        slots = tuple(held.index(i) if i in held else None for i in range(len(every)))
        return Mlps(gate_up, down, memory, slots, Mlps.table(memory, slots))

    def fill_mlp(self, mlps: Mlps, slot: int, entries: MlpEntries) -> None:
        gate_up, down = mlps.matrices(slot)
        self._fill(gate_up, entries[:2])
        self._fill(down, entries[2:])

    def _mlps(self, every: list[MlpEntries], held: range, arena: Arena) -> Mlps:
        mlps = self.blank_mlps(every, held, arena)
        for slot, number in enumerate(held):
            self.fill_mlp(mlps, slot, every[number])
        return mlps

    def _matrix(self, *entries: Entry) -> Matrix:
        """The entries' rows, one below the other."""
        layout = self._layout(entries)
        matrix = Matrix.over(self.main.take(layout.nbytes), layout)
        self._fill(matrix, entries)
        return matrix

    def _layout(self, entries: Sequence[Entry]) -> Layout:
        rows = sum(entry.shape[0] for entry in entries)
        return Layout(rows, entries[0].shape[1], self.source.format(entries[0]))

    def _fill(self, matrix: Matrix, entries: Sequence[Entry]) -> None:
        row = 0
        for entry in entries:
            if self.source.format(entry) != matrix.format:
                raise ModelError(
                    f"{entry.name} is not stored like the matrices that it is multiplied with. "
                    "Quantize the original model with `localmla quantize`."
                )
            matrix[row : row + entry.shape[0]].copy_(self.source.matrix(entry))
            row += entry.shape[0]

    def _norm(self, entry: Entry, eps: float | None = None) -> Norm:
        return Norm(self._vector(entry), eps or self.architecture.norm_eps)

    def _vector(self, entry: Entry) -> Tensor:
        return self.source.vector(entry).to(self.main.device, torch.float32, copy=True)
