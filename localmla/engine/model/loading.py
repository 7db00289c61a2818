"""Builds a decoder from a source of weights, each tensor copied once to where it will stay."""

import dataclasses
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.architecture import Mixture
from localmla.checkpoint.config import MAX_EXPERTS
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.layouts import mlp_layouts
from localmla.checkpoint.ngram_shards import StoresTable
from localmla.checkpoint.packings.table import damaged
from localmla.checkpoint.reader import WeightSource
from localmla.checkpoint.rope import Rope
from localmla.checkpoint.streams import SinkhornStreams
from localmla.engine.kernels.weights import (
    ExpertBiases,
    FeedForward,
    Mlps,
    NgramNorms,
    Norm,
    PostNorms,
    Router,
)
from localmla.engine.model.convolutions import dilated_convolution
from localmla.engine.model.decoder import Decoder, OuterSumming
from localmla.engine.model.layer import LatentLayer, Layer, PostNormLayer
from localmla.engine.model.matrices import load_joined, load_matrix, load_mlps, load_presorted
from localmla.engine.model.mixers.table import MIXERS
from localmla.engine.model.mtp import MtpLayer
from localmla.engine.model.ngram_table import NgramTable
from localmla.engine.model.rope import RopeTables
from localmla.engine.model.stream_layer import (
    BalancedMix,
    GatedMix,
    NgramWeights,
    StreamLayer,
    StreamMix,
)
from localmla.engine.model.summed_layer import SummedLayer, sublayers
from localmla.formats.matrix import Joined, Matrix, Projection
from localmla.platform.allocation import Arena


class RamMatrices(NamedTuple):
    """Where a GPU's layers keep the matrices that do not fit in VRAM."""

    arena: Arena
    layers: range
    has_head: bool


def open_ngram_table(source: WeightSource) -> NgramTable | None:
    if not (spec := source.architecture.ngrams):
        return None
    assert isinstance(source, StoresTable)
    return NgramTable(spec, source.table_shards())


class Loader:
    """Each layer's first `resident` experts go into `main`, and the next `offloaded` into `ram`.

    `lookup` is an arena for the embedding.
    """

    def __init__(
        self,
        source: WeightSource,
        main: Arena,
        ram: Arena,
        resident: int,
        offloaded: int = MAX_EXPERTS,
        moved: RamMatrices | None = None,
        lookup: Arena | None = None,
    ) -> None:
        self.source = source
        self.architecture = source.architecture
        self.inventory = Inventory(source.architecture)
        self.main = main
        self.ram = ram
        self.resident = resident
        self.offloaded = offloaded
        self.moved = moved or RamMatrices(main, range(0), False)
        self.lookup = lookup or main

    def load(self, context: int, threads: int, on_layer: Callable[[], None]) -> Decoder:
        """The decoder takes positions below `context`."""
        rope_tables, layers = RopeTables(context), []
        numbers, table = range(len(self.architecture.layers)), open_ngram_table(self.source)
        with ThreadPoolExecutor(threads) as pool:
            outer = pool.submit(self.outer)
            for layer in pool.map(lambda number: self.layer(number, rope_tables), numbers):
                layers.append(layer)
                on_layer()
        return dataclasses.replace(
            outer.result(), layers=tuple(layers), rope_tables=rope_tables, ngram_table=table
        )

    def outer(self) -> Decoder:
        """A decoder with no layers: the embedding, the final norm and the head."""
        architecture, inventory = self.architecture, self.inventory
        embedding = load_matrix(self.source, inventory.embedding, self.lookup)
        head, arena = embedding, self.moved.arena if self.moved.has_head else self.main
        if not architecture.tied_head:
            head = load_matrix(self.source, inventory.head, arena)
        unscaled = self._input_norm(inventory.final_norm, architecture.norm_eps)
        final_norm = Norm(unscaled.weight * architecture.logit_scale, unscaled.eps)
        summing, last_mix = None, self._stream_mix(inventory.final_norm, inventory.last_mix)
        if architecture.layers[0].summing:
            norm, query = inventory.outer_summing
            summing = OuterSumming(
                self._norm(norm, architecture.norm_eps), self._vector(query)[None]
            )
        return Decoder(
            architecture, embedding, (), final_norm, head, RopeTables(0), summing, last_mix
        )

    def layer(self, number: int, rope_tables: RopeTables) -> Layer:
        spec, inventory = self.architecture.layer(number), self.inventory
        mixture, experts = spec.mlp.mixture, inventory.experts(number)
        offloaded = range(self.resident, len(experts))[: self.offloaded]
        mixer = MIXERS[type(spec.mixer)](spec.mixer, _MixerWeights(self, number, rope_tables))
        router = self._router(number, mixture) if mixture else None
        block = self._feed_forward(number, experts)
        layer = Layer(
            spec=spec,
            mixer=mixer,
            router=router,
            feed_forward=block,
            offloaded=self._mlps(experts, offloaded, self.ram) if offloaded else None,
            kind=self._kind(number),
            router_norm=self._router_norm(number) or block.norm,
        )
        return self._with_its_joins(layer, number)

    def mtp_layer(self, decoder: Decoder) -> MtpLayer:
        """The first of the source's MTP layers, which shares the decoder's rope tables."""
        number, eps = self.source.mtp_layers[0], self.architecture.norm_eps
        parts, streams = self.inventory.mtp_parts(number), self.architecture.mtp_layer.streams
        state_norm, last_norm = self._norm(parts["hnorm"], eps), parts["shared_head.norm"]
        if isinstance(streams, SinkhornStreams):  # all have the same gains
            state_norm = Norm(state_norm.weight.repeat(streams.count), eps)
        last_mix = self.inventory.mtp_last_mix(number, last_norm)
        return MtpLayer(
            token_norm=self._norm(parts["enorm"], eps),
            state_norm=state_norm,
            projection=self._matrix(parts["eh_proj"]),
            layer=self.layer(number, decoder.rope_tables),
            final_norm=self._input_norm(last_norm, eps),
            last_mix=self._stream_mix(last_norm, last_mix) if streams else None,
        )

    def _with_its_joins(self, layer: Layer, number: int) -> Layer:
        """As the subclass that its spec asks for, if any."""
        spec, fields = layer.spec, dict(vars(layer))
        if spec.post_norms:
            after_mixer, after_mlp = self._post_norms(number)
            return PostNormLayer(**fields, after_mixer=after_mixer, after_mlp=after_mlp)
        if spec.summing:
            tensors = {key: self._vector(e) for key, e in self.inventory.summing(number).items()}
            mixer, mlp = sublayers(tensors, spec.norm_eps)
            return SummedLayer(**fields, summing=spec.summing, around_mixer=mixer, around_mlp=mlp)
        if spec.streams:
            around = self.inventory.norms(number), self.inventory.stream_mixes(number)
            first, second = map(self._stream_mix, *around)
            assert first and second
            ngrams = self._ngrams(number)
            return StreamLayer(**fields, before_mixer=first, before_mlp=second, ngrams=ngrams)
        if entries := self.inventory.latent(number):
            fields["feed_forward"] = dataclasses.replace(layer.feed_forward, norm=None, dense=None)
            shared = dataclasses.replace(layer.feed_forward, experts=None)
            into, back = map(self._matrix, entries)
            return LatentLayer(**fields, shared=shared, to_latent=into, from_latent=back)
        return layer

    def _stream_mix(self, norm: Entry, entries: dict[str, Entry]) -> StreamMix | None:
        if not (spec := self.architecture.streams):
            return None
        if isinstance(spec, SinkhornStreams):
            ones = self._floats(torch.ones(self.architecture.residual_width))
            tensors = {key: self._vector(entry) for key, entry in entries.items()}
            return BalancedMix.of(spec, Norm(ones, self.architecture.norm_eps), tensors)
        down = Joined.of(
            [self._matrix(entries[key]) for key in ("down", "inject") if key in entries]
        )
        gains = self._norm(norm, self.architecture.norm_eps)
        return GatedMix(spec, gains, down, self._matrix(entries["up"]))

    def _ngrams(self, number: int) -> NgramWeights | None:
        spec, entries = self.architecture.layer(number), self.inventory.ngram_parts(number)
        if not spec.ngrams:
            return None
        norms = (self._norm(entries[f"norm_{n}"], spec.norm_eps) for n in ("key", "query", "conv"))
        return NgramWeights(
            Joined((self._matrix(entries["key_proj"]), self._matrix(entries["value_proj"]))),
            NgramNorms(*norms),
            dilated_convolution(self._vector(entries["conv1d"]), spec.ngrams.size),
        )

    def _kind(self, number: int) -> Hashable:
        """A layer's spec, and its matrices' formats and place, decide which kernels it launches."""
        inventory, format_of = self.inventory, self.source.format
        entries = [*inventory.mixer(number).values(), *inventory.small_tensors(number)]
        entries += inventory.dense_mlp(number) or ()
        formats = tuple(format_of(entry) for entry in entries if entry.role != "vector")
        experts = mlp_layouts(inventory.experts(number), format_of).distinct
        return self.architecture.layer(number), formats, experts, number in self.moved.layers

    def _arena_for(self, number: int) -> Arena:
        """That of a layer's movable matrices."""
        return self.moved.arena if number in self.moved.layers else self.main

    def _feed_forward(self, number: int, experts: list[MlpEntries]) -> FeedForward:
        spec, inventory = self.architecture.layer(number), self.inventory
        dense, gate = inventory.dense_mlp(number), inventory.dense_gate(number)
        held = range(len(experts))[: self.resident]
        norm = (
            self._input_norm(inventory.norms(number)[1], spec.norm_eps) if spec.mlp.exists else None
        )
        for_experts = inventory.extra_norms(number).get("pre_feedforward_layernorm_2")
        return FeedForward(
            self._norm(for_experts, spec.norm_eps) if for_experts else norm,
            spec.mlp.activation,
            spec.residual_scale,
            dense=self._mlps([dense], range(1), self._arena_for(number)) if dense else None,
            experts=self._mlps(experts, held, self.main) if held else None,
            dense_gate=self._floats(self.source.matrix(gate).codes[0]) if gate else None,
            biases=self._expert_biases(number),
            dense_norm=norm if for_experts else None,
        )

    def _expert_biases(self, number: int) -> ExpertBiases | None:
        if not (entries := self.inventory.expert_biases(number)):
            return None
        gate, up, down = map(self._vector, entries)
        return ExpertBiases(torch.stack((gate, up), 1), down)

    def _router(self, number: int, mixture: Mixture) -> Router:
        entries = self.inventory.router_vectors(number)
        bias, logit_bias, scales = (
            self._vector(entries[key]) if key in entries else None
            for key in ("bias", "logit_bias", "per_expert_scale")
        )
        usage = torch.zeros(mixture.experts, dtype=torch.int64, device=self.main.device)
        matrix = self._matrix(self.inventory.router(number)[0])
        picks = self._hash_table(entries["picks"], mixture) if "picks" in entries else None
        return Router(mixture, matrix, bias, usage, logit_bias, scales, picks)

    def _hash_table(self, entry: Entry, mixture: Mixture) -> Tensor:
        picks = self._vector(entry)
        if not ((picks >= 0) & (picks < mixture.experts)).all():
            raise damaged(entry.name, "names an expert that the model lacks")
        return picks.int()

    def _router_norm(self, number: int) -> Norm | None:
        if not (scale := self.inventory.router_vectors(number).get("scale")):
            return None
        gains = self._vector(scale) * self.architecture.hidden**-0.5
        return Norm(gains, self.architecture.layer(number).norm_eps)

    def _post_norms(self, number: int) -> tuple[PostNorms, PostNorms]:
        spec, entries = self.architecture.layer(number), self.inventory.extra_norms(number)

        def norm(name: str) -> Norm:
            return self._norm(entries[f"post_{name}"], spec.norm_eps)

        parts = [f"feedforward_layernorm_{part}" for part in (1, 2) if spec.mlp.mixture]
        scale = float(self.source.vector(entries["layer_scalar"]))
        after_mlp = PostNorms(norm("feedforward_layernorm"), tuple(map(norm, parts)), scale)
        return PostNorms(norm("attention_layernorm")), after_mlp

    def _mlps(self, every: list[MlpEntries], held: range, arena: Arena) -> Mlps:
        return load_mlps(self.source, every, held, arena, self.main.device)

    def _matrix(self, entry: Entry) -> Matrix:
        return load_matrix(self.source, entry, self.main)

    def _norm(self, entry: Entry, eps: float) -> Norm:
        return Norm(self._vector(entry), eps)

    def _input_norm(self, entry: Entry, eps: float) -> Norm:
        """Of a sublayer or the head. With gated streams, the entry is their mix's norm instead."""
        if self.architecture.gated_streams:
            return Norm.identity(self.architecture.hidden, self.main.device)
        return self._norm(entry, eps)

    def _vector(self, entry: Entry) -> Tensor:
        vector, offset = self._floats(self.source.vector(entry)), self.inventory.gain_offset(entry)
        return vector.add_(offset) if offset else vector

    def _floats(self, stored: Tensor) -> Tensor:
        return stored.to(self.main.device, torch.float32, copy=True)


class _MixerWeights:
    """The `MixerWeights` of one layer."""

    def __init__(self, loader: Loader, number: int, rope_tables: RopeTables) -> None:
        self._loader, self._number, self._rope_tables = loader, number, rope_tables
        self._entries = loader.inventory.mixer(number)
        self._eps = loader.architecture.layer(number).norm_eps

    def input_norm(self, part: int = 0) -> Norm:
        entry = self._loader.inventory.mixer_norms(self._number)[part]
        return self._loader._input_norm(entry, self._eps)

    def weightless_norm(self, width: int) -> Norm:
        return Norm(self._loader._floats(torch.ones(width)), self._eps)

    def matrix(self, name: str) -> Matrix:
        loader = self._loader
        stays = name in loader.architecture.layer(self._number).mixer.kernel_matrices
        arena = loader.main if stays else loader._arena_for(self._number)
        return load_matrix(loader.source, self._entries[name], arena)

    def joined(self, *names: str) -> Projection:
        entries = [self._entries[name] for name in names]
        return load_joined(self._loader.source, entries, self._loader._arena_for(self._number))

    def presorted_matrix(self, name: str) -> tuple[Matrix, Tensor | None]:
        return load_presorted(self._loader.source, self._entries[name], self._loader.main)

    def vector(self, *names: str) -> Tensor:
        return torch.cat([self._loader._vector(self._entries[name]) for name in names])

    def norm(self, name: str, eps: float | None = None) -> Norm:
        return self._loader._norm(self._entries[name], eps or self._eps)

    def rope_table(self, rope: Rope) -> Tensor:
        return self._rope_tables.get(rope, self._loader.main.device)
