"""A GGUF file of random weights in the shape of a config, for both localmla and llama.cpp.

It covers Qwen3.5, Qwen3-Next, gpt-oss and Gemma 4. It has no vocabulary and no MTP layer.
"""

import functools
import math

import gguf
import numpy as np

from localmla.checkpoint.gguf.families import GGUF_FAMILIES
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.rope import Proportional, Yarn
from localmla.formats.blocks import BLOCKS
from localmla.formats.codecs.ggml import random_blocks
from tests.support.gguf_files import NUMBERS
from tests.support.sources import inventory_of

# A token's own embedding outweighs what the layers add, so its picks cannot be foreseen.
_EMBEDDING_SIZE = 8.0
_DISTINCT_BLOCKS = 2**16 + 1  # valid blocks are slow to draw. Being odd, rows seldom repeat
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1"}  # where 256 does not divide a row. Otherwise Q8_0


def write_random_gguf(config, path, bulk="q4_k", others="q8_0"):
    """`bulk` is the type of the routed experts, or of the MLPs in a model with none."""
    architecture = inventory_of(config).architecture
    name = next(n for n, row in GGUF_FAMILIES.items() if architecture.family in row.families)
    writer, random = gguf.GGUFWriter(path, name), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    for key, value in _metadata(architecture).items():
        kinds = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        add = (kinds | {str: writer.add_string, list: writer.add_array})[type(value)]
        add(f"{name}.{key}", value)
    is_bulk = "_exps." if architecture.mixture else ".ffn_"
    tensors = {
        tensor: (shape, _element(tensor, shape, bulk if is_bulk in tensor else others))
        for tensor, shape in _shapes(architecture, GGUF_FAMILIES[name].mlp_norm).items()
    }
    for tensor, (shape, element) in tensors.items():
        kind = gguf.GGMLQuantizationType(NUMBERS[element])
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            tensor, shape, np.float32, math.prod(shape) // weights * nbytes, kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, (shape, element) in tensors.items():
        writer.write_tensor_data(_values(architecture, tensor, shape, element, random))
    writer.close()
    return path


def _element(name, shape, wanted):
    if len(shape) == 1 or name.endswith(".bias") or "_inp" in name or "conv1d" in name:
        return "float32"
    return _FALLBACKS.get(wanted, "q8_0") if shape[-1] % BLOCKS[wanted].weights else wanted


def _values(architecture, name, shape, element, random):
    size = shape[-1] ** -0.5
    if name == "token_embd.weight":
        size = _EMBEDDING_SIZE / architecture.embedding_scale
    if element in BLOCKS:
        pool, count = _blocks(element, size), math.prod(shape) // BLOCKS[element].weights
        return pool[(np.arange(count) + random.integers(len(pool))) % len(pool)]
    if name == "rope_freqs.weight":
        turning = architecture.layers[-1].mixer.rope.scaling.pairs
        return np.float32([1] * turning + [1e30] * (shape[0] - turning))
    noise = random.standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(noise - 2)
    if name.endswith(".bias") or "sinks" in name:
        return noise / 10
    return 1 + noise / 10 if len(shape) == 1 and "shexp" not in name else noise * np.float32(size)


@functools.lru_cache(maxsize=16)
def _blocks(element, size):
    blocks = random_blocks(element, _DISTINCT_BLOCKS, size, np.random.default_rng(0))
    return blocks.numpy().reshape(_DISTINCT_BLOCKS, -1)


def _metadata(architecture):
    mixers = [layer.mixer for layer in architecture.layers]
    full, mlp = architecture.mtp_layer.mixer, architecture.layers[0].mlp
    keys = {
        "vocab_size": architecture.vocabulary,
        "block_count": len(mixers),
        "context_length": architecture.max_context,
        "embedding_length": architecture.hidden,
        "feed_forward_length": mlp.dense_width or mlp.mixture.width,
        "attention.head_count": full.heads,
        "attention.head_count_kv": [getattr(m, "kv_heads", full.kv_heads) for m in mixers],
        "attention.layer_norm_rms_epsilon": architecture.norm_eps,
        **_head_keys(full, ""),
    }
    if mixture := mlp.mixture:
        keys |= {"expert_count": mixture.experts, "expert_used_count": mixture.top_k}
        keys |= {"expert_feed_forward_length": mixture.width}
        keys |= {"expert_shared_feed_forward_length": mlp.dense_width} if mlp.dense_gate else {}
    if isinstance(yarn := full.rope.scaling, Yarn):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": yarn.factor}
        keys |= {"rope.scaling.original_context_length": yarn.original_context}
    if isinstance(first := mixers[0], GatedDelta):
        return keys | _delta_keys(first, mixers, full.rope.width // 2)
    keys |= {"attention.sliding_window": first.window}
    keys |= {"attention.sliding_window_pattern": [bool(mixer.window) for mixer in mixers]}
    if architecture.logit_cap:
        keys |= {"final_logit_softcapping": architecture.logit_cap, **_head_keys(first, "_swa")}
        keys |= {"embedding_length_per_layer_input": 0}
    return keys


def _head_keys(spec, suffix):
    keys = dict.fromkeys(("attention.key_length", "attention.value_length"), spec.head_width)
    keys |= {"rope.dimension_count": spec.rope.width, "rope.freq_base": spec.rope.theta}
    return {key + suffix: value for key, value in keys.items()}


def _delta_keys(spec, mixers, pairs):
    return {
        "attention.recurrent_layers": [isinstance(mixer, GatedDelta) for mixer in mixers],
        "rope.dimension_sections": [(pairs + 2 - axis) // 3 for axis in range(3)] + [0],
        "ssm.conv_kernel": spec.taps,
        "ssm.state_size": spec.key_width,
        "ssm.group_count": spec.key_heads,
        "ssm.time_step_rank": spec.value_heads,
        "ssm.inner_size": spec.value_heads * spec.value_width,
    }


def _shapes(architecture, mlp_norm):
    hidden, rope = architecture.hidden, architecture.mtp_layer.mixer.rope
    table = architecture.vocabulary, hidden
    shapes = {"token_embd.weight": table, "output_norm.weight": (hidden,)}
    shapes |= {} if architecture.tied_head else {"output.weight": table}
    if isinstance(rope.scaling, Proportional):
        shapes["rope_freqs.weight"] = (rope.width // 2,)
    for number, layer in enumerate(architecture.layers):
        mixer = _delta if isinstance(layer.mixer, GatedDelta) else _attention
        own = {f"{norm}.weight": (hidden,) for norm in ("attn_norm", mlp_norm, *_post_norms(layer))}
        own |= {"layer_output_scale.weight": (1,)} if layer.post_norms else {}
        own |= mixer(layer.mixer, hidden) | _mlp(layer.mlp, hidden)
        shapes |= {f"blk.{number}.{name}": shape for name, shape in own.items()}
    return shapes


def _post_norms(layer):
    parts = ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2") if layer.mlp.mixture else ()
    return ("post_attention_norm", "post_ffw_norm", *parts) if layer.post_norms else ()


def _delta(spec, hidden):
    heads, values = spec.value_heads, spec.parts[2]
    gates = {"ssm_beta.weight": (heads, hidden), "ssm_alpha.weight": (heads, hidden)}
    return {
        "attn_qkv.weight": (spec.channels, hidden),
        "attn_gate.weight": (values, hidden),
        **({"ssm_ba.weight": (2 * heads, hidden)} if spec.fused_ba else gates),
        "ssm_conv1d.weight": (spec.channels, spec.taps),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (spec.value_width,),
        "ssm_out.weight": (hidden, values),
    }


def _attention(spec, hidden):
    shapes = {}
    for name, shape in spec.tensors(hidden).items():
        module, _, tensor = name.partition(".")
        module = module.replace("o_proj", "output").removesuffix("_proj")
        shapes[f"attn_{module}.{tensor or 'weight'}"] = shape
    return shapes


def _mlp(spec, hidden):
    def matrices(suffix, width, *stack):
        sides = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return {f"ffn_{name}{suffix}.weight": (*stack, *shape) for name, shape in sides.items()}

    shapes = matrices("_shexp" * spec.dense_gate, spec.dense_width) if spec.dense_width else {}
    shapes |= {"ffn_gate_inp_shexp.weight": (hidden,)} if spec.dense_gate else {}
    if not (mixture := spec.mixture):
        return shapes
    routed = {"ffn_gate_inp.weight": (mixture.experts, hidden)}
    routed |= matrices("_exps", mixture.width, mixture.experts)
    if mixture.affine:
        routed |= {name.replace(".weight", ".bias"): shape[:-1] for name, shape in routed.items()}
    if mixture.learned_scales:
        routed |= {"ffn_gate_inp.scale": (hidden,), "ffn_down_exps.scale": (mixture.experts,)}
    return shapes | routed
