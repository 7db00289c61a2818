"""A model's shape and maths as data. Layers read these fields and never a family's name."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from localmla.checkpoint.cache_specs import CacheSpec, PagedSpec
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.ngrams import Ngrams
from localmla.checkpoint.rope import LongRope, Rope
from localmla.checkpoint.streams import GatedStreams, StreamSpec
from localmla.checkpoint.summing import Summing

# The first four give activation(gate) * up. The reference kernels spell out the others.
Activation = Literal[
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "clamped_swiglu",
    "softcapped_swiglu",
    "relu_squared",
    "limited_swiglu",
]
UNGATED: Activation = "relu_squared"  # its MLPs have no gate matrix
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702  # of the clamped one
PLAIN_LIMIT = 10.0  # of the limited one, which is SiLU's but for that
GATE_CAP, UP_CAP = 4.0, 25.0  # of the softcapped one


@dataclass(frozen=True)
class Mixture:
    """The routed experts of an MoE layer, and the rule that picks among them."""

    experts: int
    top_k: int
    width: int
    sigmoid: bool = False  # otherwise softmax
    biased: bool = False  # choose on score + bias, and rank a group by its best two
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = False
    scale: float = 1.0
    affine: bool = False  # the router's product has a bias, and so has each of an expert's three
    # The router has a norm of its own, and a scale for each expert's weight.
    learned_scales: bool = False
    latent: int | None = None  # the width of the experts' input and output, if they are projected
    root_softplus: bool = False  # scores are sqrt(softplus(logit)), and no softmax


@dataclass(frozen=True)
class MlpSpec:
    activation: Activation
    dense_width: int  # of the MLP that every token runs: beside a mixture, the shared experts
    mixture: Mixture | None = None
    dense_gate: bool = False  # the sigmoid of one more product multiplies the dense MLP's result
    hashed: bool = False  # a table has each token's experts, and the router only weighs them

    @property
    def exists(self) -> bool:
        return bool(self.dense_width or self.mixture)


@dataclass(frozen=True)
class LayerSpec:
    """The mixer, then the MLP. Each reads an RMS norm of the residual, and adds its result."""

    mixer: MixerSpec
    mlp: MlpSpec
    norm_eps: float
    residual_scale: float = 1.0  # multiplies what is added
    # Each result passes a norm before it is added, and a learned number multiplies the residual at
    # the layer's end. Beside a mixture, the dense MLP has norms of its own before and after it.
    post_norms: bool = False
    summing: Summing | None = None  # in place of a plain residual
    streams: StreamSpec | None = None  # likewise
    ngrams: Ngrams | None = None  # they join the streams before the mixer reads them


@dataclass(frozen=True)
class Names:
    """How a family spells its tensors on disk."""

    block: str = "mlp"
    router: str = "gate"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router_bias: str = "gate.e_score_correction_bias"
    shared: str | None = "shared_experts"  # None if `block` is that MLP, with the mixture beside it
    interleaved: bool = False  # in stacks of experts, the gate's and the up rows take turns
    transposed: bool = False  # stacks of floats are `[experts, inputs, outputs]`
    mixer: str | None = None  # the module of every mixer, in place of each one's own
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    split_layers: bool = False  # each mixer and each MLP is numbered as a layer of its own
    # Where the MTP layer lies apart: its projection, the two norms before it, and its last norm.
    mtp: tuple[str, ...] = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    # The layers' numbers, in the order that a token passes them. A looped model repeats some:
    # those visits share the layer's weights, and each has caches of its own.
    visits: tuple[int, ...]
    max_context: int
    norm_eps: float  # of the norms outside the layers
    tied_head: bool
    names: Names
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    centred_norms: bool = False  # a norm's gain is 1 + its weight
    mtp_apart: bool = False  # the MTP layer's tensors lie under `mtp.`, and not among the layers
    padded_vocabulary: int | None = None  # the rows of the published tables, whose last are unused
    mtp_mixer: MixerSpec | None = None  # if the MTP layer's is not that of the last to attend

    @cached_property
    def mtp_layer(self) -> LayerSpec:
        """A layer for multi-token prediction (MTP), where there is one, is shaped like the last.

        It always attends, and it has streams only if the head learns how to read them.
        """
        attending = [layer for layer in self.layers if layer.mixer.ropes]
        last = (attending or self.layers)[-1]
        streams = self.streams if self.streams and self.streams.learned_end else None
        mixer, mlp = self.mtp_mixer or last.mixer.standalone, replace(last.mlp, hashed=False)
        return replace(last, mixer=mixer, mlp=mlp, streams=streams, ngrams=None)

    def layer(self, number: int) -> LayerSpec:
        """Checkpoints number their MTP layers after the others."""
        return self.layers[number] if number < len(self.layers) else self.mtp_layer

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(number for number, layer in enumerate(self.layers) if layer.mlp.mixture)

    @cached_property
    def moe_visits(self) -> tuple[int, ...]:
        """The numbers of the MoE layers, in the order that a token passes them."""
        return tuple(number for number in self.visits if self.layers[number].mlp.mixture)

    @cached_property
    def stored_numbers(self) -> tuple[int, ...]:
        """Each layer's number on disk, which is its mixer's, and then the first that is free."""
        halves = (1 + (self.names.split_layers and layer.mlp.exists) for layer in self.layers)
        return tuple(itertools.accumulate(halves, initial=0))

    @property
    def streams(self) -> StreamSpec | None:
        return self.layers[0].streams

    @property
    def gated_streams(self) -> GatedStreams | None:
        """With these, every norm of the residual belongs to a mix of the streams."""
        return self.streams if isinstance(self.streams, GatedStreams) else None

    @property
    def residual_width(self) -> int:
        """Of all streams, side by side."""
        return self.hidden * (self.streams.count if self.streams else 1)

    @cached_property
    def ngram_layer(self) -> int | None:
        return next((number for number, layer in enumerate(self.layers) if layer.ngrams), None)

    @property
    def ngrams(self) -> Ngrams | None:
        return None if self.ngram_layer is None else self.layers[self.ngram_layer].ngrams

    def caches_of(self, layer: LayerSpec) -> tuple[CacheSpec, ...]:
        """Those of one visit: the mixer's, and then any of the n-grams."""
        of_ngrams = (layer.ngrams.state(self.residual_width),) if layer.ngrams else ()
        return *layer.mixer.caches, *of_ngrams

    @property
    def expert_input(self) -> int:
        """The width of what a routed expert reads, and of its result."""
        return (self.mixture and self.mixture.latent) or self.hidden

    @cached_property
    def mixture(self) -> Mixture | None:
        """All MoE layers have the same, so that any expert fits any slot of the expert cache."""
        return self.layers[self.moe_layers[0]].mlp.mixture if self.moe_layers else None

    @cached_property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Of every cache that a forward pass uses, in the order of the visits."""
        return tuple(spec for number in self.visits for spec in self.caches_of(self.layers[number]))

    @property
    def has_indexer(self) -> bool:
        return any(isinstance(spec, PagedSpec) and spec.most_read for spec in self.cache_specs)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ones. Layers with equal rope share one table."""
        return tuple(dict.fromkeys(rope for layer in self.layers for rope in layer.mixer.ropes))

    def uses_long_rope(self, context: int) -> bool:
        """Whether this context selects LongRoPE's long factors, which change every cached key."""
        scalings = (rope.scaling for rope in self.ropes)
        return any(isinstance(s, LongRope) and s.is_long(context) for s in scalings)
