"""The kernel interface, on the C++ extension."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Selection
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.cpu.views import address, native, rows
from localmla.engine.kernels.interface import Projecting
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.kernels.weights import (
    CompressedHeads,
    Compressor,
    DeltaHeads,
    FeedForward,
    GroupedHeads,
    IndexHeads,
    LatentHeads,
    MambaHeads,
    MessageGates,
    NgramNorms,
    Norm,
    PostNorms,
    RelativeHeads,
    Router,
    Routing,
    ShortConvolution,
    SinkhornMix,
)
from localmla.engine.request import SAMPLING_PARAMS
from localmla.errors import InputError, ResourceError
from localmla.formats.matrix import Joined, Matrix, Projection


def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""
    return list(native.instruction_sets())


@dataclass
class Recording:
    """Native calls, which can be made again on whatever their tensors hold by then."""

    calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # keeps the calls' addresses valid

    def replay(self) -> None:
        for function, arguments in self.calls:
            function(*arguments)


class CpuKernels:
    """Between its calls no torch operation may use threads: they would spin against ours."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or instruction_sets()[0]
        if instruction_set not in instruction_sets():
            raise InputError(
                f"This processor has no {instruction_set}. "
                f"Choose one of {', '.join(instruction_sets())}."
            )
        self.name = f"C++ ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        try:
            self.machine = native.Machine(threads, instruction_set)
        except RuntimeError:
            raise ResourceError(f"The system refused {threads} threads. Lower --threads.") from None
        self._view = functools.cache(views.view)
        self._recording: Recording | None = None

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        """Operations inside are noted, and not run."""
        self._recording = Recording()
        try:
            yield self._recording
        finally:
            self._recording = None

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        out = self._new(len(tokens), table.layout.columns)
        self._call("embed", self._view(table), address(tokens, torch.int32), scale, rows(out))
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out, width = self._new(*x.shape), len(norm.weight)
        self._call("normalize", rows(x, width), width, self._view(norm), rows(out))
        return out

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        if isinstance(matrix, Joined):
            out = self._new(len(x), matrix.rows)
            for part, columns in zip(matrix.matrices, out.split(matrix.heights, 1), strict=True):
                self._project(x, part, norm, columns)
            return out
        return self._project(x, matrix, norm, self._new(len(x), matrix.layout.rows))

    def project_each(self, projections: Sequence[Projecting]) -> list[Tensor]:
        return [self.project(*arguments) for arguments in projections]

    def project_groups(self, x: Tensor, matrix: Matrix) -> Tensor:
        out, (height, width, _) = self._new(len(x), matrix.rows), matrix.layout
        step = height // len(inputs := x.split(width, 1))
        for first, own in zip(range(0, height, step), inputs, strict=True):
            share, columns = self._view(matrix).slice(first, step), out[:, first : first + step]
            self._call("project", rows(own, width), share, self._view(None), rows(columns, step))
        return out

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        height, width, _ = matrix.layout
        operands = rows(residual, height), rows(x, width), self._view(matrix)
        self._call("add_projection", *operands, scale)

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        operands = rows(residual, len(bias)), address(bias, torch.float32), len(bias)
        self._call("add_bias", *operands, scale)

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        width = residual.shape[1]
        assert all(len(norm.weight) == width for norm in (norms.total, *norms.parts))
        assert len(norms.parts) in (0, len(outputs))
        parts = views.planes(outputs, *residual.shape)
        self._call("add_normed", rows(residual), parts, width, views.view(norms))

    def cap(self, logits: Tensor, limit: float) -> None:
        self._call("cap", rows(logits), logits.shape[1], limit)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        spec = heads.spec
        out = self._new(len(queries), spec.heads * spec.value_width)
        inputs = rows(queries, spec.heads * spec.query_width), rows(latents, sum(cache.parts))
        state = self._view(heads), self._view(cache), views.batch(batch, cache)
        self._call(
            "latent_attention", *inputs, *state, views.selection(selection, len(out)), rows(out)
        )
        return out

    def grouped_attention(
        self,
        qkv: Tensor,
        heads: GroupedHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        spec = heads.spec
        out = self._new(len(qkv), spec.heads * spec.head_width)
        inputs = rows(qkv, spec.qkv_width)
        state = self._view(heads), self._view(cache), views.batch(batch, cache)
        self._call(
            "grouped_attention", inputs, *state, views.selection(selection, len(out)), rows(out)
        )
        return out

    def compress(
        self, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
    ) -> None:
        assert [c.parts for c in caches] == [c.parts for c in compressor.spec.caches()]
        inputs = rows(x, compressor.spec.input_width), self._view(compressor)
        self._call("compress", *inputs, [views.pooled(cache, batch) for cache in caches])

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        heads: IndexHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Selection:
        spec, count = heads.spec, len(queries)
        assert cache.parts == (spec.keys.width,) and cache.pool == spec.keys.pool
        selection = Selection(self._new(count, spec.budget, dtype=torch.int32), cache.pool)
        by_head = native.Rows(0, 0, 0) if weights is None else rows(weights, spec.heads)
        inputs = rows(queries, spec.query_width), by_head, self._view(heads)
        outputs = views.pooled(cache, batch), views.selection(selection, count)
        self._call("select_keys", *inputs, *outputs)
        return selection

    def compressed_attention(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        caches: Sequence[PagedCache],
        batch: Batch,
        selection: Selection | None,
    ) -> Tensor:
        spec, out = heads.spec, self._new(*queries.shape)
        assert [c.parts for c in caches] == [(spec.keys.width,)] * (1 + bool(spec.entries))
        inputs = rows(queries, spec.heads * spec.keys.width), self._view(heads)
        cached = (
            [views.pooled(cache, batch) for cache in caches],
            views.selection(selection, len(out)),
        )
        self._call("compressed_attention", *inputs, *cached, rows(out))
        return out

    def gated_delta(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        cache: StateCache,
        batch: Batch,
        apart: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        spec = heads.spec
        out = self._new(len(projected), spec.value_heads * spec.value_width)
        state = self._view(heads), views.states(cache, heads), views.state_batch(batch)
        _, z, b, a = projected.split([spec.channels, *spec.parts[3:]], 1)
        a, z = apart or (a, z)
        gates = rows(z, out.shape[1]), rows(b), rows(a, len(heads.step_bias))
        self._call("gated_delta", rows(projected), *gates, *state, rows(out))
        return out

    def mamba(
        self, projected: Tensor, heads: MambaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        out = self._new(len(projected), heads.spec.parts[0])
        state = self._view(heads), views.states(cache, heads), views.state_batch(batch)
        self._call("mamba", rows(projected, sum(heads.spec.parts)), *state, rows(out))
        return out

    def relative_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        heads: RelativeHeads,
        cache: PagedCache,
        state: StateCache,
        batch: Batch,
    ) -> Tensor:
        spec, count = heads.spec, len(queries)
        keys, values = (
            self.convolve(*operands, batch, None)
            for operands in zip((keys, values), heads.convolutions, state.tensors, strict=False)
        )
        out = self._new(count, spec.parts[0])
        inputs = rows(queries, sum(spec.parts)), *views.planes((keys, values), count, spec.kv_width)
        cached = self._view(heads), self._view(cache), views.batch(batch, cache)
        self._call("relative_attention", *inputs, *cached, rows(out))
        return out

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        taps, channels = convolution.taps.shape
        out = self._new(len(x), channels)
        inputs = rows(x, channels + convolution.heads * taps), self._view(convolution)
        state = views.floats(history, len(history), taps - 1, channels), views.state_batch(batch)
        [start] = [native.Rows(0, 0, 0)] if onto is None else views.planes([onto], *out.shape)
        self._call("convolve", *inputs, *state, start, rows(out))
        return out

    def mix_sums(self, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
        count, width = sums[0].shape
        out = self._new(len(queries), count, width)
        inputs = views.planes(sums, count, width), rows(queries, width), width
        self._call("mix_sums", *inputs, views.planes(out.unbind(), count, width))
        return out

    def gate_messages(
        self,
        sums: Sequence[Tensor],
        queries: Tensor,
        previous: Sequence[Tensor],
        gates: MessageGates,
    ) -> Tensor:
        x, messages = self.mix_sums(sums, queries), self.mix_sums(previous, gates.queries)
        out, shape = self._new(*messages.shape), (x.shape[1], gates.up.shape[1] // 2)
        inputs, given, outs = (views.planes(t.unbind(), *shape) for t in (x, messages, out))
        inputs *= len(given) // len(inputs)
        for arguments in zip(inputs, given, self._view(gates), outs, strict=True):
            self._call("gate_message", *arguments)
        return out

    def repeat(self, x: Tensor, streams: int) -> Tensor:
        out = self._new(len(x), streams * x.shape[1])
        self._call("repeat", rows(x), views.streams(out, streams), rows(out))
        return out

    def normalize_streams(self, x: Tensor, norm: Norm, streams: int) -> Tensor:
        out, inputs = self._new(*x.shape), rows(x, len(norm.weight))
        shape = views.streams(x, streams)
        self._call("normalize_streams", inputs, self._view(norm), shape, rows(out))
        return out

    def activate_low_rank(self, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
        low, weights = self._new(len(x), rank), self._new(len(x), x.shape[1] - rank)
        outs = (views.table(out, *out.shape) for out in (low, weights))
        self._call("activate_low_rank", rows(x), streams, *outs)
        return low, weights

    def mean_of_gated(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        out, inputs = self._new(len(x), x.shape[1] // streams), views.planes((x, gates), *x.shape)
        self._call("mean_of_gated", *inputs, views.streams(x, streams), rows(out))
        return out

    def weigh_streams(self, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
        count = mix.spec.count
        out, weights = (
            self._new(len(x), x.shape[1] // count),
            self._new(len(x), len(mix.bias) - count),
        )
        inputs = rows(x, mix.matrix.shape[1]), self._view(mix), views.streams(x, count)
        self._call("weigh_streams", *inputs, rows(out), views.table(weights, *weights.shape))
        return out, weights

    def join_streams(self, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
        streams = x.shape[1] // outputs[0].shape[1]
        assert weights.shape[1] in (streams, streams + streams**2)
        inputs = views.planes(outputs, len(x), x.shape[1] // streams)
        joining = views.table(weights, len(x), weights.shape[1]), views.streams(x, streams)
        self._call("join_streams", rows(x), inputs, *joining)

    def gate_ngrams(self, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
        out, streams = self._new(*x.shape), x.shape[1] // (projected.shape[1] - x.shape[1])
        inputs = rows(x, len(norms.query.weight)), rows(projected), self._view(norms)
        self._call("gate_ngrams", *inputs, views.streams(x, streams), rows(out))
        return out

    def add_silu(self, x: Tensor, added: Tensor) -> None:
        self._call("add_silu", *views.planes((x, added), *x.shape), x.shape[1])

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Routing:
        shape = len(x), router.mixture.top_k
        routing = Routing(self._new(*shape, dtype=torch.int32), self._new(*shape))
        inputs = rows(x, router.matrix.layout.columns)
        weights = self._view(norm), self._view(router)
        self._call("route", inputs, *weights, address(tokens, torch.int32), views.routing(routing))
        return routing

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        self.add_feed_forward_of(residual, residual, block, routing)

    def add_feed_forward_of(
        self, out: Tensor, x: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """`out += block(x)`."""
        both = (rows(tensor, views.input_width(block)) for tensor in (out, x))
        self._call("add_feed_forward", *both, views.view(block), views.routing(routing))

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        parts, width = self._new(2, *x.shape), views.input_width(block)
        operands = *map(rows, parts.unbind()), rows(x, width), x.shape[1]
        self._call("feed_forward", *operands, views.view(block), views.routing(routing))
        return parts

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        count, vocabulary = logits.shape
        assert params.shape == (count, SAMPLING_PARAMS) and state.seen.shape[1] == vocabulary
        tokens = self._new(count, dtype=torch.int32)
        inputs = (
            rows(logits),
            vocabulary,
            address(params, torch.float32),
            address(slots, torch.int32),
        )
        self._call("sample", *inputs, *map(address, state), address(tokens))
        return tokens

    def fill_in(self, tokens: Tensor, slots: Tensor, sampled: Tensor) -> Tensor:
        filled = np.where(tokens.numpy() < 0, sampled.numpy()[slots.numpy()], tokens.numpy())
        return torch.from_numpy(filled.clip(min=0))

    def gather(self, out: Tensor, sources: list[int]) -> None:
        """Fills each row of `out` with the bytes at an address."""
        assert len(sources) == len(out)
        self.machine.gather(address(out, torch.uint8), sources, out.shape[1])

    def read_memory(self, words: Tensor) -> int:
        return int(self.machine.read_memory(address(words, torch.int64), words.numel()))

    def _project(self, x: Tensor, matrix: Matrix, norm: Norm | None, out: Tensor) -> Tensor:
        inputs = rows(x, matrix.layout.columns)
        self._call("project", inputs, self._view(matrix), self._view(norm), rows(out))
        return out

    def _call(self, name: str, *arguments: Any) -> None:
        if self._recording:
            self._recording.calls.append((getattr(self.machine, name), arguments))
        else:
            getattr(self.machine, name)(*arguments)

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        if self._recording:
            self._recording.tensors.append(tensor)
        return tensor
