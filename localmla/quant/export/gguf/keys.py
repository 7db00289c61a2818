"""An architecture as a GGUF file's metadata. `checkpoint/gguf/keys.py` goes the other way.

Nothing here checks that the keys can say all there is to say: `fidelity.py` reads them back.
"""

import math
from collections.abc import Callable
from typing import Any

from localmla.checkpoint.architecture import GATE_CAP, PLAIN_LIMIT, UP_CAP, Architecture
from localmla.checkpoint.gguf.keys import ROOT_SOFTPLUS, SIGMOID, SOFTMAX
from localmla.checkpoint.gguf.rope import FIXED, LONG, SHORT, Factors, llama3_factors
from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.compressed import PUBLISHED_RATIOS, CompressedAttention
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.mixers.indexed_mla import INDEX_NORM_EPS, IndexedLatentAttention
from localmla.checkpoint.mixers.indexer import Indexer
from localmla.checkpoint.mixers.mamba import Mamba
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.checkpoint.rope import NO_ROPE, Linear, Llama3, LongRope, Proportional, Rope, Yarn
from localmla.checkpoint.streams import SinkhornStreams
from localmla.quant.export.gguf.target import Target

Keys = dict[str, Any]

_KV_HEADS, _DENSE_WIDTH = "attention.head_count_kv", "feed_forward_length"
_NEVER_TURNS = 1e30  # as a divisor of a frequency


def architecture_keys(target: Target) -> Keys:
    model, mixture = target.architecture, target.architecture.mixture
    dense = (layer.mlp.dense_width for layer in model.layers if not layer.mlp.mixture)
    keys: Keys = {
        "vocab_size": model.vocabulary,
        "block_count": model.stored_numbers[-1] + target.mtp_layers,
        "context_length": model.max_context,
        "embedding_length": model.hidden,
        _DENSE_WIDTH: max(dense, default=0) or (mixture.width if mixture else 0),
        "attention.head_count": target.attention.heads,
        "attention.layer_norm_rms_epsilon": model.norm_eps,
    }
    if target.mtp_layers:
        keys["nextn_predict_layers"] = target.mtp_layers
    if mixture:
        keys["expert_count"], keys["expert_used_count"] = mixture.experts, mixture.top_k
        keys["expert_feed_forward_length"] = mixture.width
    for part in _PARTS[target.name]:
        keys |= part(target)
    return {f"{target.name}.{key}": value for key, value in keys.items()}


def rope_factors(target: Target) -> Factors:
    """The tensors that stretch each of rope's frequencies by a factor of its own."""
    for rope in target.attention.ropes:
        scaling, pairs = rope.scaling, rope.width // 2
        if isinstance(scaling, Llama3):
            return {FIXED: llama3_factors(scaling, rope.theta, pairs)}
        if isinstance(scaling, LongRope):
            return {LONG: scaling.long_factors, SHORT: scaling.short_factors}
        if target.name == "gemma4":
            turning = scaling.pairs if isinstance(scaling, Proportional) else pairs
            return {FIXED: [1.0] * turning + [_NEVER_TURNS] * (pairs - turning)}
    return {}


def _head(spec: GroupedAttention | RelativeAttention, suffix: str = "") -> Keys:
    keys: Keys = {f"attention.{part}_length": spec.head_width for part in ("key", "value")}
    for rope in set(spec.ropes) - {NO_ROPE}:
        keys |= {"rope.dimension_count": rope.width, "rope.freq_base": rope.theta}
    return {key + suffix: value for key, value in keys.items()}


def _stretch(rope: Rope) -> Keys:
    scaling, gain = rope.scaling, rope.gain
    keys: Keys = {}
    if isinstance(scaling, Linear):
        keys = {"type": "linear", "factor": scaling.factor}
    elif isinstance(scaling, LongRope):
        keys = {"type": "longrope", "original_context_length": scaling.original_context}
    elif isinstance(scaling, Yarn):
        gain /= 1 + 0.1 * math.log(max(scaling.factor, 1))  # which readers add themselves
        keys = {
            "type": "yarn",
            "factor": scaling.factor,
            "original_context_length": scaling.original_context,
            "yarn_beta_fast": scaling.beta_fast,
            "yarn_beta_slow": scaling.beta_slow,
            "yarn_truncate": scaling.truncate,
        }
    if not math.isclose(gain, 1):
        keys["attn_factor"] = gain
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _grouped(target: Target) -> Keys:
    spec = target.attention
    assert isinstance(spec, GroupedAttention)
    return {_KV_HEADS: spec.kv_heads, **_head(spec), **_stretch(spec.rope)}


def _latent(target: Target) -> Keys:
    spec = target.attention
    assert isinstance(spec, LatentAttention)
    keys: Keys = {
        _KV_HEADS: spec.heads,
        "attention.q_lora_rank": spec.query_rank or 0,
        "attention.kv_lora_rank": spec.rank,
        "attention.key_length": spec.query_width,
        "attention.value_length": spec.value_width,
        "rope.dimension_count": spec.rope.width,
        "rope.freq_base": spec.rope.theta,
        **_stretch(spec.rope),
    }
    if not spec.split_kv_up:
        return keys
    if isinstance(yarn := spec.rope.scaling, Yarn) and yarn.factor > 1:
        keys.pop("rope.scaling.attn_factor", None)  # DeepSeek's gain is all on the softmax
        softmax_gain = spec.scale * math.sqrt(spec.query_width)
        multiplier = (math.sqrt(softmax_gain) - 1) / math.log(yarn.factor)
        keys["rope.scaling.yarn_log_multiplier"] = round(multiplier, 9)
    return keys | {  # the plain keys then describe the cache, as one head's
        _KV_HEADS: 1,
        "attention.key_length": spec.row_width,
        "attention.value_length": spec.rank,
        "attention.key_length_mla": spec.query_width,
        "attention.value_length_mla": spec.value_width,
    }


def _gating(target: Target) -> Keys:
    if not (mixture := target.architecture.mixture):
        return {}
    usual = SIGMOID if mixture.sigmoid else SOFTMAX
    return {"expert_gating_func": ROOT_SOFTPLUS if mixture.root_softplus else usual}


def _router(target: Target) -> Keys:
    if not (mixture := target.architecture.mixture):
        return {}
    return {
        **_gating(target),
        "expert_group_count": mixture.groups,
        "expert_group_used_count": mixture.kept_groups,
        "expert_weights_norm": mixture.normalize,
        "expert_weights_scale": mixture.scale,
    }


def _shared_width(model: Architecture) -> int:
    return model.layers[model.moe_layers[0]].mlp.dense_width


def _shared_expert(target: Target) -> Keys:
    model = target.architecture
    return {"expert_shared_feed_forward_length": _shared_width(model)} if model.mixture else {}


def _deepseek_mlps(target: Target) -> Keys:
    """llama.cpp asks for the experts' sizes even if every layer is dense."""
    model, mixture = target.architecture, target.architecture.mixture
    return {
        **_router(target),
        "leading_dense_block_count": min(model.moe_layers, default=len(model.layers)),
        "expert_feed_forward_length": mixture.width if mixture else 0,
        "expert_shared_count": _shared_width(model) // mixture.width if mixture else 0,
    }


def _windows(target: Target) -> list[int]:
    return [getattr(layer.mixer, "window", None) or 0 for layer in target.architecture.layers]


def _one_window(target: Target) -> Keys:
    return {"attention.sliding_window": window} if (window := max(_windows(target))) else {}


def _some_windows(target: Target) -> Keys:
    return {
        "attention.sliding_window": max(_windows(target)) or target.architecture.max_context,
        "attention.sliding_window_pattern": list(map(bool, _windows(target))),
    }


def _two_head_shapes(target: Target) -> Keys:
    """The plain keys are about the layers with no window."""
    mixers = [
        layer.mixer
        for layer in target.architecture.layers
        if isinstance(layer.mixer, GroupedAttention | RelativeAttention)
    ]
    return {
        _KV_HEADS: [mixer.kv_heads for mixer in mixers],
        **_head(min(mixers, key=lambda mixer: bool(mixer.window))),
        **_head(max(mixers, key=lambda mixer: bool(mixer.window)), "_swa"),
        **_some_windows(target),
        "final_logit_softcapping": target.architecture.logit_cap or 0.0,
    }


def _gemma(target: Target) -> Keys:
    return {
        _DENSE_WIDTH: target.architecture.layers[0].mlp.dense_width,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    }


def _granite(target: Target) -> Keys:
    model = target.architecture
    return {
        "attention.scale": target.attention.scale,
        "embedding_scale": model.embedding_scale,
        "residual_scale": model.layers[0].residual_scale,
        "logit_scale": 1 / model.logit_scale,
    }


def _state(taps: int, state_width: int, groups: int, heads: int, head_width: int) -> Keys:
    keys = {"conv_kernel": taps, "state_size": state_width, "group_count": groups}
    keys |= {"time_step_rank": heads, "inner_size": heads * head_width}
    return {f"ssm.{key}": value for key, value in keys.items()}


def _delta(target: Target) -> Keys:
    spec = target.mixer(GatedDelta)
    flags = [layer.mixer == spec for layer in target.architecture.layers]
    return {
        **_state(spec.taps, spec.key_width, spec.key_heads, spec.value_heads, spec.value_width),
        "attention.recurrent_layers": flags + [False] * target.mtp_layers,
        "full_attention_interval": flags.index(False) + 1,  # for readers that know no list
    }


def _rope_axes(target: Target) -> Keys:
    """Rope's pairs, dealt to time, height and width. In text, the three agree."""
    pairs = target.attention.ropes[0].width // 2
    return {"rope.dimension_sections": [(pairs + 2 - axis) // 3 for axis in range(3)] + [0]}


def _nemotron(target: Target) -> Keys:
    """Mixers and MLPs are blocks of their own, known by which of two sizes they have."""
    model, spec = target.architecture, target.mixer(Mamba)
    kv_heads, blocks = target.mixer(GroupedAttention).kv_heads, []
    for number in range(len(model.layers) + target.mtp_layers):
        mixer, mlp = model.layer(number).mixer, model.layer(number).mlp
        heads, width = kv_heads * (mixer != spec), (mlp.mixture and mlp.mixture.width) or 0
        if number < len(model.layers):
            blocks += [(heads, 0), (0, width or mlp.dense_width)][: 1 + mlp.exists]
        else:
            blocks.append((heads, width))
    keys = {
        **_state(spec.taps, spec.state_width, spec.groups, spec.heads, spec.head_width),
        _KV_HEADS: [heads for heads, _ in blocks],
        _DENSE_WIDTH: [width for _, width in blocks],
        "attention.layer_norm_epsilon": model.norm_eps,
    }
    if model.mixture:
        keys |= {"expert_shared_count": 1, "moe_latent_size": model.mixture.latent or 0}
    return keys


def _inkling(target: Target) -> Keys:
    model, spec = target.architecture, target.attention
    sums = [layer.summing for layer in model.layers if layer.summing]
    core = [number for number, summing in enumerate(sums) if summing.gate_rank]
    assert isinstance(spec, RelativeAttention) and model.mixture
    return {
        "vocab_size_unpadded": model.vocabulary,
        "activation.situ_beta": GATE_CAP,
        "activation.situ_linear_beta": UP_CAP,
        "attention.log_scale_alpha": spec.log_gain,
        "attention.log_scale_floor": spec.log_floor,
        "attention.qk_clip": spec.longest_key,
        "attention.relative_clip": spec.longest_relative,
        "attention.relative_extent": spec.extent,
        "attention.relative_length": spec.relative_width,
        "attn_res.block_size": sum(summing.block == 1 for summing in sums),
        "expert_weights_scale": model.mixture.scale,
        "loop.start": core[0],
        "loop.end": core[-1] + 1,
        "loop.count": model.visits.count(core[0]),
        "loop.gate_rank": sums[core[0]].gate_rank,
        "rope.dimension_count": 0,
        "shortconv.l_cache": spec.taps,
    }


def _indexer(spec: Indexer, top_k: int) -> Keys:
    keys = {"head_count": spec.heads, "key_length": spec.keys.width, "top_k": top_k}
    return {f"attention.indexer.{key}": value for key, value in keys.items()}


def _token_indexer(target: Target) -> Keys:
    spec = target.mixer(IndexedLatentAttention).indexer
    return _indexer(spec, spec.budget)


def _shared_indexers(target: Target) -> Keys:
    mixers = (layer.mixer for layer in target.architecture.layers)
    return {"attention.indexer.types": [mixer == mixer.standalone for mixer in mixers]}


def _sinkhorn(target: Target) -> Keys:
    streams = target.architecture.streams
    assert isinstance(streams, SinkhornStreams)
    if streams.count != 4:
        raise target.lacks(f"{streams.count} streams, where it has four")
    keys = {"count": streams.count, "sinkhorn_iterations": streams.iterations}
    return {f"hyper_connection.{k}": v for k, v in {**keys, "epsilon": streams.eps}.items()}


def _limited_mlps(target: Target) -> Keys:
    limits = [PLAIN_LIMIT] * (len(target.architecture.layers) + target.mtp_layers)
    return {"swiglu_clamp_exp": limits, "swiglu_clamp_shexp": limits}


def _compressed(target: Target) -> Keys:
    model = target.architecture
    specs = [each.mixer for each in model.layers if isinstance(each.mixer, CompressedAttention)]
    ratios = [spec.entries.pool if spec.entries else 0 for spec in specs]
    near, far = specs[ratios.index(min(ratios))], max(specs, key=lambda spec: bool(spec.indexer))
    if not far.indexer or not PUBLISHED_RATIOS.keys() >= set(ratios):
        raise target.lacks("a model with no indexer, or with groups of neither 4 nor 128 tokens")
    stretch = _stretch(far.keys.rope)
    stretch.pop("rope.scaling.attn_factor", None)  # no reader adds a gain in this architecture
    return {
        **_indexer(far.indexer, far.indexer.budget),
        **stretch,
        _KV_HEADS: 1,
        **{f"attention.{part}_length": far.keys.width for part in ("key", "value")},
        "attention.q_lora_rank": far.query_rank,
        "attention.sliding_window": far.window,
        "attention.output_group_count": far.groups,
        "attention.output_lora_rank": far.group_rank,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": far.keys.rope.theta,
        "rope.dimension_count": far.keys.rope.width,
        "rope.freq_base": near.keys.rope.theta,
        "embedding_length_out": model.residual_width,
        "expert_shared_count": 1,
        "hash_layer_count": sum(layer.mlp.hashed for layer in model.layers),
    }


def _pooled_hybrid(target: Target) -> Keys:
    model, linear = target.architecture, target.mixer(ChannelDelta)
    indexer = target.mixer(IndexedLatentAttention).indexer
    layers = map(model.layer, range(len(model.layers) + target.mtp_layers))
    return {
        **_indexer(indexer, indexer.budget * indexer.keys.pool),
        _KV_HEADS: [int(layer.mixer != linear) for layer in layers],
        **_shared_indexers(target),
        "attention.indexer.kpool": indexer.keys.pool,
        "attention.indexer.kpool_select_tail": True,
        "attention.layer_norm_epsilon": INDEX_NORM_EPS,
        "kda.gate_lower_bound": linear.floor,
        "kda.head_dim": linear.key_width,
        "ssm.conv_kernel": linear.taps,
    }


def _qwen4(target: Target) -> Keys:
    model, spec = target.architecture, target.mixer(IndexedGroupedAttention)
    layers, pool = range(len(model.layers) + target.mtp_layers), spec.indexer.keys.pool
    if pool == 1:
        raise target.lacks("an indexer whose blocks are single tokens")
    assert model.gated_streams
    return {
        **_indexer(spec.indexer, spec.indexer.budget * pool),
        "attention.compress_ratios": [pool * (model.layer(n).mixer == spec) for n in layers],
        "hyper_connection.count": model.gated_streams.count,
        "hyper_connection.low_rank": model.gated_streams.rank,
    }


def _ngrams(target: Target) -> Keys:
    """A tuple is written as a list of 64-bit numbers."""
    model, layer = target.architecture, target.architecture.ngram_layer
    if not (spec := model.ngrams) or layer is None:
        return {}
    if spec.width != model.hidden or not isinstance(model.layers[layer].mixer, GatedDelta):
        raise target.lacks("n-grams of another width than the model's, or in a layer that attends")
    return {
        "embedding_length_per_layer_input": spec.row_width,
        "ple.layers": [layer],
        "ple.ngram_size": spec.size,
        "ple.heads_per_ngram": len(spec.head_rows) // (spec.size - 1),
        "ple.conv_kernel": spec.taps,
        "ple.eos_token_id": spec.end_token,
        "ple.layer_multipliers": spec.multipliers,
        "ple.head_offsets": spec.head_offsets,
        "ple.head_vocab_sizes": spec.head_rows,
    }


# By `general.architecture`: what it needs beyond the keys that all have.
_PARTS: dict[str, tuple[Callable[[Target], Keys], ...]] = {
    "deepseek2": (_latent, _deepseek_mlps),
    "deepseek32": (_latent, _deepseek_mlps, _token_indexer),
    "deepseek4": (_compressed, _router, _sinkhorn, _limited_mlps),
    "gemma4": (_two_head_shapes, _gemma),
    "glm-dsa": (_latent, _deepseek_mlps, _token_indexer, _shared_indexers),
    "glm5-next": (_latent, _deepseek_mlps, _pooled_hybrid, _sinkhorn, _limited_mlps),
    "glm4moe": (_grouped, _deepseek_mlps),
    "gpt-oss": (_grouped, _some_windows),
    "granitemoe": (_grouped, _granite),
    "inkling2_loop": (_two_head_shapes, _inkling),
    "llama": (_grouped, _one_window),
    "minicpm3": (_latent,),
    "minimax-m2": (_grouped, _gating),
    "nemotron_h": (_grouped, _nemotron),
    "nemotron_h_moe": (_grouped, _nemotron, _router, _shared_expert),
    "qwen3": (_grouped,),
    "qwen35": (_grouped, _delta, _rope_axes),
    "qwen35moe": (_grouped, _delta, _rope_axes, _shared_expert),
    "qwen3moe": (_grouped,),
    "qwen3next": (_grouped, _delta, _shared_expert),
    "qwen4exp": (_grouped, _delta, _rope_axes, _shared_expert, _qwen4, _ngrams),
}
