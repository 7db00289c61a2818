"""Weights as the kernels take them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.architecture import Activation, Mixture
from localmla.checkpoint.layouts import MlpLayouts
from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.indexer import Compression, Indexer
from localmla.checkpoint.mixers.mamba import Mamba
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.checkpoint.streams import SinkhornStreams
from localmla.formats.matrix import Joined, Matrix, Projection


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation."""

    weight: Tensor  # float32
    eps: float

    @classmethod
    def identity(cls, width: int, device: torch.device) -> "Norm":
        """For an input that is normed already, and kernels that have a norm fused into them.

        float32 loses the mean square of such an input beside this epsilon, whose root is the gain.
        """
        return cls(torch.full((width,), 2.0**20, dtype=torch.float32, device=device), 2.0**40)


@dataclass(frozen=True, eq=False)
class SplitKvUp:
    """MLA's `kv_up` as GGUF files hold it. The two halves may differ in format."""

    keys: Matrix  # [heads * rank, nope]: each head's part is transposed
    values: Matrix  # [heads * value, rank]

    def expand(self) -> Tensor:
        """The whole `kv_up`, in float32."""
        heads = self.keys.rows // self.values.layout.columns
        keys, values = (m.expand().unflatten(0, (heads, -1)) for m in (self.keys, self.values))
        return torch.cat((keys.mT, values), 1).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class LatentHeads:
    spec: LatentAttention
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    latent_norm: Norm
    kv_up: Matrix | SplitKvUp  # [heads * (nope + value), rank]


@dataclass(frozen=True, eq=False)
class GroupedHeads:
    spec: GroupedAttention
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    query_norm: Norm | None  # as wide as one head or as all, by `spec.qk_norm`
    key_norm: Norm | None
    bias: Tensor | None  # float32, of queries, keys and values
    sinks: Tensor | None = None  # float32 [heads]: logits, which `spec.scale` does not multiply
    value_norm: Norm | None = None  # as wide as one head


@dataclass(frozen=True, eq=False)
class Compressor:
    """All in float32."""

    spec: Compression
    rope_table: Tensor  # [positions, cos and sin, rope width / 2]
    norm: Norm
    norm_bias: Tensor | None = None  # with it the norm is a LayerNorm, which takes off the mean
    gate_bias: Tensor | None = None  # [pool, gates], by a token's place in its group


@dataclass(frozen=True, eq=False)
class IndexHeads:
    spec: Indexer
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    query_norm: Norm | None = None  # as wide as one head


@dataclass(frozen=True, eq=False)
class CompressedHeads:
    spec: CompressedAttention
    rope_table: Tensor  # float32 [positions, cos and sin, rope width / 2]
    query_norm: Norm  # as wide as one head
    sinks: Tensor  # float32 [heads]


@dataclass(frozen=True, eq=False)
class SinkhornMix:
    """In float32. The rows are for reading the streams, and any more for joining and mixing."""

    spec: SinkhornStreams
    norm: Norm  # all ones, and as wide as all streams
    matrix: Tensor
    bias: Tensor


@dataclass(frozen=True, eq=False)
class NgramNorms:
    """Each is as wide as all streams, but taken over each one's."""

    key: Norm
    query: Norm
    value: Norm


@dataclass(frozen=True, eq=False)
class DeltaHeads:
    """All in float32."""

    spec: GatedDelta
    taps: Tensor  # [taps, channels]: the last multiplies the token's own input
    decay: Tensor  # [value heads], below 0. The state keeps exp(decay * softplus(a + step_bias))
    # [value heads]. With a `ChannelDelta` it is [keys], and each channel of a key keeps
    # exp(floor * sigmoid(-decay * (a + step_bias))).
    step_bias: Tensor
    norm: Norm  # of each value head's output


@dataclass(frozen=True, eq=False)
class MambaHeads:
    """All in float32."""

    spec: Mamba
    taps: Tensor  # [taps, channels]: the last multiplies the token's own input
    tap_bias: Tensor  # [channels]
    decay: Tensor  # [heads], below 0. With step = softplus(dt + step_bias), exp(decay * step) stays
    step_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: so much of x joins the output
    norm: Norm  # as wide as all heads, but taken over each group's. The gate comes before it


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """A causal convolution of each channel by itself.

    With `heads`, a token's channels are followed by `[heads, taps]` numbers. Each adds to the tap
    in its place, for that token's output and the channels of that head.
    """

    taps: Tensor  # float32 [taps, channels]: the last multiplies the token's own input
    heads: int = 0


@dataclass(frozen=True, eq=False)
class RelativeHeads:
    """All in float32."""

    spec: RelativeAttention
    query_gains: Tensor  # [heads, head width], before the query is shortened
    relative_gains: Tensor  # [heads, relative width], likewise
    distances: Tensor  # [extent, relative width]
    value_norm: Norm  # as wide as one head
    convolutions: tuple[ShortConvolution, ShortConvolution]  # of the keys, and of the values


@dataclass(frozen=True, eq=False)
class MessageGates:
    """Several gates, each of which blends an input with a message. All in float32."""

    queries: Tensor  # [gates, hidden], which mix the messages from the sums of the pass before
    down: Tensor  # [gates, rank, 2 * hidden], of the two side by side, each through a norm
    up: Tensor  # [gates, 2 * hidden, rank]: how much of the input is forgotten, then the message's
    eps: float  # of those norms, which have no weights


@dataclass(frozen=True, eq=False)
class Mlps:
    """MLPs of one shape, each a single run of bytes that can be moved as a whole."""

    layouts: MlpLayouts
    memory: Tensor  # uint8 [those held here, the bytes of a slot]
    slots: tuple[int | None, ...]  # each MLP's row of `memory`, or None if it is elsewhere
    addresses: Tensor  # int64: where each starts, or 0. It is all that a kernel knows of placement
    members: (
        Tensor | None
    )  # int64 [distinct layouts, MLPs]: 1 where an MLP has it. None if all agree
    # If the MLPs are read from disk as needed: their `CachedLayer` in the C++ extension. No MLP
    # then has a row of its own, and the cache changes `addresses` at any time.
    cached: Any = None

    @classmethod
    def over(
        cls,
        memory: Tensor,
        layouts: MlpLayouts,
        slots: tuple[int | None, ...],
        device: torch.device,
    ) -> "Mlps":
        """`device` is the model's: a GPU may run MLPs whose `memory` is RAM."""
        starts = [0 if slot is None else memory[slot].data_ptr() for slot in slots]
        addresses = torch.tensor(starts, dtype=torch.int64, device=memory.device)
        members = None
        if len(layouts.distinct) > 1:
            members = functional.one_hot(torch.tensor(layouts.numbers)).T.contiguous().to(device)
        return cls(layouts, memory, slots, addresses, members)

    @property
    def width(self) -> int:
        return self.layouts.distinct[0].down.columns

    def bytes_of(self, number: int) -> Tensor:
        slot = self.slots[number]
        assert slot is not None
        return self.memory[slot]

    def matrices(self, number: int) -> tuple[Projection, Matrix]:
        """Views of an MLP that is held here: gate and up (or up alone), then down."""
        memory, layout = self.bytes_of(number), self.layouts[number]
        places = zip((*layout.gate_up, layout.down), layout.offsets, strict=False)
        *gate_up, down = (Matrix.over(memory[start:], part) for part, start in places)
        return Joined.of(gate_up), down


@dataclass(frozen=True, eq=False)
class Router:
    mixture: Mixture
    matrix: Matrix
    bias: Tensor | None  # float32: added to the scores, for the choice alone
    usage: Tensor  # int64 [experts]: how often each was picked
    logit_bias: Tensor | None = None  # float32: added to the product
    expert_scales: Tensor | None = None  # float32: multiplies a pick's weight, last of all
    # int32 [vocabulary, top_k]: each token's experts. One that is listed twice weighs double, and
    # another then takes the free place, with no weight.
    picks: Tensor | None = None


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k], best first; -1 in a padding row
    weights: Tensor  # float32 [tokens, top_k]


class ExpertBiases(NamedTuple):
    """Of all of a layer's experts, wherever they are held.

    If two devices share an expert by its hidden columns, the one with the first adds `down`.
    """

    gate_up: Tensor  # float32 [experts, gate and up, width]
    down: Tensor  # float32 [experts, hidden]


@dataclass(frozen=True, eq=False)
class FeedForward:
    """`scale * (dense(x) + sum of weight * expert(x))`, where `x` is the normalised input."""

    norm: Norm | None  # None for experts in a latent space, which take their input as it is
    activation: Activation
    scale: float
    dense: Mlps | None
    experts: Mlps | None
    dense_gate: Tensor | None = None  # float32 [hidden]: sigmoid(x . this) multiplies dense(x)
    biases: ExpertBiases | None = None
    dense_norm: Norm | None = None  # replaces `norm` for the dense MLP, in `feed_forward` alone


@dataclass(frozen=True, eq=False)
class PostNorms:
    """The norms that a sublayer's output passes before it joins the residual."""

    total: Norm
    parts: tuple[Norm, ...] = ()  # for an output in two parts, each one's own
    scale: float = 1.0  # multiplies the residual afterwards
