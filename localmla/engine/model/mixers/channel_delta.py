"""Runs the delta rule with a decay for each channel (KDA)."""

from collections.abc import Sequence

from torch import Tensor

from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import normalize
from localmla.engine.kernels.weights import DeltaHeads
from localmla.engine.model.mixers.mixer import Cache, MixerWeights

_RAISING = "f_b_proj", "g_b_proj"


class ChannelDeltaMixer:
    output_bias: Tensor | None = None

    def __init__(self, spec: ChannelDelta, weights: MixerWeights) -> None:
        self.norm = weights.input_norm()
        self.inputs = weights.joined(*spec.inputs)
        self.raising = tuple(map(weights.matrix, _RAISING))
        self.heads = DeltaHeads(
            spec,
            taps=weights.vector(*(f"{part}_conv1d.weight" for part in "qkv"))[:, 0].T.contiguous(),
            decay=-weights.vector("A_log").exp(),
            step_bias=weights.vector("dt_bias"),
            norm=weights.norm("o_norm.weight"),
        )
        self.output = weights.matrix("o_proj")

    def __call__(
        self, kernels: Kernels, x: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> Tensor:
        [cache] = caches
        assert isinstance(cache, StateCache)
        projected, *lows = self._project(kernels, x)
        pairs = zip(lows, self.raising, strict=True)
        a, z = kernels.project_each([(low, matrix, None) for low, matrix in pairs])
        return kernels.gated_delta(projected, self.heads, cache, batch, (a, z))

    def matrix_inputs(self, kernels: Kernels, x: Tensor) -> dict[str, Tensor]:
        lows = dict(zip(_RAISING, self._project(kernels, x)[1:], strict=True))
        return dict.fromkeys(self.heads.spec.inputs, normalize(x, self.norm)) | lows

    def _project(self, kernels: Kernels, x: Tensor) -> Sequence[Tensor]:
        spec, projected = self.heads.spec, kernels.project(x, self.inputs, self.norm)
        return tuple(projected.split([sum(spec.parts), spec.key_width, spec.key_width], 1))
