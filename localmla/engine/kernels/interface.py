"""The operations that a back end supplies. They are coarse, so that each back end can fuse.

Activations are `[tokens, features]` with unit stride along features. The residual is float32.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Selection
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
from localmla.formats.format import WHOLE_ROW, Format
from localmla.formats.matrix import Matrix, Projection

NOT_FINITE = -2  # sampled in place of a token when a logit is NaN or infinite
BANNED = -1e30  # the logit of a token that is not allowed
ROUNDING_GROUP = 32  # activations that share a scale when rounded to int8
ROUNDING_BLOCK = 128  # the same for tensor cores: an outlier coarsens only its own block
UNIT_EPS = 1e-6  # keeps a division by a length finite, wherever the config has no say

Projecting = tuple[Tensor, Projection, Norm | None]  # the arguments of `Kernels.project`


def tensor_core_type(format: Format, capability: int) -> str | None:
    """The 8-bit type in which a card's tensor cores take these codes as they are, if any.

    Activations are then rounded to the same type. int8 in groups is kept to bf16 products.
    """
    if format.zeros or format.ordered:
        return None
    match format.traits.tensor_core:
        case "int8" if format.group >= WHOLE_ROW:
            return "int8"
        case "e4m3" if format.group >= ROUNDING_BLOCK and capability >= 89:
            return "e4m3"
    return None


class Kernels(Protocol):
    name: str

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        """`scale * table[tokens]`, in float32."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """`norm(x)`, as a new tensor."""

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        """`norm(x) @ matrix.T`, in float32."""

    def project_each(self, projections: Sequence[Projecting]) -> list[Tensor]:
        """Several of `project` for the same tokens, none of which waits for another."""

    def project_groups(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x` is the inputs of several groups, side by side. Each has its share of the rows."""

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        """`residual += scale * x @ matrix.T`."""

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        """`residual += scale * bias`."""

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        """`residual = scale * (residual + total(y))`.

        `y` is the one output, or with `parts` the sum of the two, each through its norm.
        """

    def cap(self, logits: Tensor, limit: float) -> None:
        """`logits = limit * tanh(logits / limit)`. One that is not finite becomes NaN."""

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        """Norm, rotate and cache `latents` (`[latent | key]`), then attend: `[tokens, values]`.

        With a `selection`, a token sees only the groups that it has chosen, and the incomplete one.
        """

    def grouped_attention(
        self,
        qkv: Tensor,
        heads: GroupedHeads,
        cache: PagedCache,
        batch: Batch,
        selection: Selection | None = None,
    ) -> Tensor:
        """Add the bias, norm and rotate queries and keys, cache keys and values, then attend.

        `qkv` follows `spec.heights`. The sigmoid of its gates multiplies the result. A `selection`
        is as for `latent_attention`.
        """

    def compress(
        self, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
    ) -> None:
        """Cache the key of each group that a token completes. `caches` follow the spec's."""

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        heads: IndexHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Selection:
        """Norm and rotate the queries, and choose among the keys of the complete groups.

        `weights` is `[tokens, heads]`. Without it, each head weighs 1.
        """

    def compressed_attention(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        caches: Sequence[PagedCache],
        batch: Batch,
        selection: Selection | None,
    ) -> Tensor:
        """Norm and rotate the queries, attend, and rotate the results back.

        `caches` are the window's and that of any entries. `compress` has filled them.
        """

    def gated_delta(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        cache: StateCache,
        batch: Batch,
        apart: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """From `[q | k | v | z | b | a]` to `[tokens, values]`: convolve, recur, norm and gate.

        A `ChannelDelta` has its `a` and its `z` `apart`, each with no gaps between its rows.
        """

    def mamba(
        self, projected: Tensor, heads: MambaHeads, cache: StateCache, batch: Batch
    ) -> Tensor:
        """From `[z | x | B | C | dt]` to `[tokens, values]`: convolve, recur, gate and norm."""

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
        """Convolve keys and values, shorten queries and keys, norm values, cache, attend, gate.

        `queries` follows `spec.parts`. The first two tensors of `state` are the convolutions'.
        """

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        """`onto + convolution(x)`, as a new tensor.

        `history` is recurrent state, `[state slots, taps - 1, channels]`: inputs, oldest first.
        """

    def mix_sums(self, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
        """`[queries, tokens, hidden]`: each query attends to the normed sums of a token."""

    def gate_messages(
        self,
        sums: Sequence[Tensor],
        queries: Tensor,
        previous: Sequence[Tensor],
        gates: MessageGates,
    ) -> Tensor:
        """`[gates, tokens, hidden]`: `mix_sums`, blended with messages mixed from `previous`.

        There is a query for each gate, or one for all.
        """

    def repeat(self, x: Tensor, streams: int) -> Tensor:
        """So many copies of each row, side by side, as all streams of a token lie."""

    def normalize_streams(self, x: Tensor, norm: Norm, streams: int) -> Tensor:
        """`norm` is as wide as all streams, but taken over each one's."""

    def activate_low_rank(self, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
        """Of `x / streams`: SiLU of `rank` columns, and twice the sigmoid of any others."""

    def mean_of_gated(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        """`x * sigmoid(gates)`, averaged over the streams."""

    def weigh_streams(self, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
        """A sum of the streams, and any weights for `join_streams`."""

    def join_streams(self, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
        """Add the sum of the outputs to each stream, times its column of `weights`.

        Any further columns are a table, `[from, to]`, which first mixes the streams.
        """

    def gate_ngrams(self, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
        """Add the value to each stream, gated by how well its key fits. Return that, normed.

        `projected` is a key for each stream, and then the value.
        """

    def add_silu(self, x: Tensor, added: Tensor) -> None:
        """`x += silu(added)`."""

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Routing:
        """Pick each token's experts, and count the picks in `router.usage`.

        `tokens` are for `router.picks`.
        """

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        """`residual += block(residual)`, leaving out the experts that are held elsewhere."""

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        """`block(x)` in two parts, `[dense and experts, tokens, hidden]`. An absent part is 0."""

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        """Draw an int32 token for each row, by its row of `Sampling.params`.

        The tokens drawn are counted into `state.seen`.
        """

    def fill_in(self, tokens: Tensor, slots: Tensor, sampled: Tensor) -> Tensor:
        """The tokens, with each negative one replaced by `sampled[slot]`, or 0 for `NOT_FINITE`."""
