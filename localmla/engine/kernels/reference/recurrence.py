"""The reference for what keeps recurrent state, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import (
    UNIT_EPS,
)
from localmla.engine.kernels.reference.pointwise import normalize, standardized
from localmla.engine.kernels.weights import (
    DeltaHeads,
    MambaHeads,
    ShortConvolution,
)


class RecurrentKernels:
    def gated_delta(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        cache: StateCache,
        batch: Batch,
        apart: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        spec, (history, memories) = heads.spec, cache.tensors
        qkv, z, b, a = projected.split([spec.channels, *spec.parts[3:]], 1)
        convolved = (_lagged(qkv, history, batch) * heads.taps).sum(1)
        q, k, v = functional.silu(convolved).split(spec.parts[:3], 1)
        q, k = _unit_heads(q, spec) * spec.key_width**-0.5, _unit_heads(k, spec)
        v, strengths = v.unflatten(1, (spec.value_heads, 1, -1)), b.sigmoid()[..., None, None]
        a, z = apart or (a, z)
        steps, decay = (a + heads.step_bias).view(len(a), spec.value_heads, -1, 1), heads.decay
        if isinstance(spec, ChannelDelta):
            keeps = (spec.floor * torch.sigmoid(-decay[:, None, None] * steps)).exp()
        else:
            keeps = (decay[:, None, None] * functional.softplus(steps)).exp()

        def advance(memory: Tensor, row: int) -> Tensor:
            memory = memory * keeps[row]
            error = v[row] - k[row, :, None] @ memory
            return torch.addcmul(memory, k[row, :, :, None], strengths[row] * error)

        outputs = _recall(q, advance, memories, batch)
        gates = z.sigmoid() if spec.sigmoid_gate else functional.silu(z)
        mixed: Tensor = normalize(outputs, heads.norm).flatten(1) * gates
        return mixed

    def mamba(
        self, projected: Tensor, heads: MambaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        spec, (history, memories) = heads.spec, cache.tensors
        z, xbc, dt = projected.split([spec.parts[0], spec.channels, spec.heads], 1)
        convolved = (_lagged(xbc, history, batch) * heads.taps).sum(1) + heads.tap_bias
        x, b, c = functional.silu(convolved).split(spec.parts[1:4], 1)
        x, sharing = x.unflatten(1, (spec.heads, -1)), spec.heads // spec.groups
        b, c = (m.unflatten(1, (spec.groups, -1)).repeat_interleave(sharing, 1) for m in (b, c))
        steps = functional.softplus(dt + heads.step_bias)[..., None]
        keeps, written = (heads.decay[:, None] * steps).exp(), steps * x

        def advance(memory: Tensor, row: int) -> Tensor:
            kept = memory * keeps[row, :, None]
            return torch.addcmul(kept, b[row, :, :, None], written[row, :, None])

        y = _recall(c, advance, memories, batch) + heads.skip[:, None] * x
        by_group = (y.flatten(1) * functional.silu(z)).unflatten(1, (spec.groups, -1))
        mixed: Tensor = standardized(by_group, heads.norm.eps).flatten(1) * heads.norm.weight
        return mixed

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        taps, heads, channels = convolution.taps, convolution.heads, history.shape[2]
        if heads:
            own = x[:, channels:].unflatten(1, (heads, -1))
            taps = taps + own.mT.repeat_interleave(channels // heads, 2)
        y = (_lagged(x[:, :channels], history, batch) * taps).sum(1)
        return y if onto is None else onto + y


def _unit_heads(x: Tensor, spec: GatedDelta) -> Tensor:
    """Queries or keys of length 1, one for each value head."""
    x = x.unflatten(1, (spec.key_heads, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
    sharing = spec.value_heads // spec.key_heads
    return x.repeat(1, sharing, 1) if spec.tiled_values else x.repeat_interleave(sharing, 1)


def _lagged(x: Tensor, history: Tensor, batch: Batch) -> Tensor:
    """`[tokens, taps, channels]`: the inputs that end in each token's. It keeps the last ones."""
    windows = []
    for span in batch.spans:
        inputs = torch.cat((history[int(batch.state_reads[span.row])], x[span.rows]))
        history[int(batch.state_writes[span.row])] = inputs[span.size :]
        windows.append(inputs.unfold(0, history.shape[1] + 1, 1).mT)
    return torch.cat(windows)


def _recall(
    queries: Tensor, advance: Callable[[Tensor, int], Tensor], memories: Tensor, batch: Batch
) -> Tensor:
    """What each row's queries read from a memory, `[heads, key, value]`, once it has written."""
    outputs = []
    for span in batch.spans:
        memory = memories[int(batch.state_reads[span.row])]
        for row in range(span.row, span.rows.stop):
            memory = advance(memory, row)
            outputs.append((queries[row, :, None] @ memory)[:, 0])
        memories[int(batch.state_writes[span.row])] = memory
    return torch.stack(outputs)
