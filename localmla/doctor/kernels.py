"""Checks a back end's kernels on small random models, whose heads have real widths."""

import functools
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.inventory import HASH_TABLE, Entry
from localmla.checkpoint.settings import Settings
from localmla.doctor.lockstep import operation_errors
from localmla.engine.kernels.interface import Kernels
from localmla.formats.blocks import BLOCKS
from localmla.formats.format import Format
from localmla.quant.random_weights import RandomWeights
from localmla.quant.recipe import Recipe
from localmla.reporting import Reporter

_BODY = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 509,
    "max_position_embeddings": 256,
}
_LATENT: dict[str, Any] = {
    **_BODY,
    "model_type": "deepseek_v2",
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
_GROUPED: dict[str, Any] = {
    **_BODY,
    "model_type": "qwen3_moe",
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 8,
    "attention_bias": True,
}
_PARTIAL_ROPE = _GROUPED | {"model_type": "minimax_m2", "attention_bias": False, "rotary_dim": 64}
_RECURRENT = _GROUPED | {
    "model_type": "qwen3_5_moe_text",
    "attention_bias": False,
    "head_dim": 256,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 128,
}
_WINDOWED = _GROUPED | {
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}
_SINKS = _WINDOWED | {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 8}
_POST_NORMS = _WINDOWED | {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "top_k_experts": 2,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,  # low enough to change these logits
}
_LOOPED = _BODY | {
    "model_type": "inkling2_loop_text",
    "num_key_value_heads": 2,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "sliding_window_size": 32,
    "rel_extent": 48,
    "n_routed_experts": 8,
    "unpadded_vocab_size": 509,
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 2, "num_passes": 2},
}
_STATE_SPACE = _GROUPED | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*E",
    "attention_bias": False,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 256,
}
_STREAMS = _RECURRENT | {
    "model_type": "qwen4_moe_text",
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_head_dim": 128,
    "indexer_budget": 8,
    "ple_layer_ids": [1],
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 2,
    "eos_token_id": 7,
}
_INDEXED_LATENT = _LATENT | {
    "model_type": "glm_moe_dsa",
    "q_lora_rank": 128,
    "index_topk": 32,
    "index_topk_pattern": "FS",
}
_COMPRESSED = _LATENT | {
    "model_type": "deepseek_v4",
    "compress_ratios": [4, 128],
    "compress_rate_hca": 8,
    "head_dim": 128,
    "index_n_heads": 8,
    "index_topk": 8,
    "n_shared_experts": 1,
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "sliding_window": 32,
}
_CHANNEL_DELTA = _LATENT | {
    "model_type": "glm5_next_text",
    "index_kpool": 4,
    "index_topk": 32,
    "layer_types": ["linear_attention", "indexed_attention"],
    "linear_num_heads": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "q_lora_rank": 128,
    "qk_rope_head_dim": 0,
}
_VARIANTS = [_SINKS, _GROUPED, _PARTIAL_ROPE, _INDEXED_LATENT, _CHANNEL_DELTA]
# Between them, these call every operation.
_KINDS = [_LATENT, _POST_NORMS, _RECURRENT, _LOOPED, _STATE_SPACE, _STREAMS, _COMPRESSED]
_CASES = [
    *((config, "int4") for config in (*_KINDS, *_VARIANTS)),
    *((_LATENT, scheme) for scheme in ("w8a8", "fp8", "nf4", "GGUF")),
]
_GGUF_TYPES = {"embedding": "q2_k", "head": "q6_k", "attention": "q4_k", "mlp": "iq3_xxs"}
_PROMPT_TOKENS, _DECODED_TOKENS = 100, 3  # enough for the kernels of long prompts
# The errors of a sound GPU stay below these. Tensor cores round fp8 products coarsely.
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.04


class Difference(NamedTuple):
    operation: str
    scheme: str
    error: float

    @property
    def is_wrong(self) -> bool:
        return self.error >= (_FP8_TOLERANCE if self.scheme == "fp8" else _TOLERANCE)


class _Weights(RandomWeights):
    def vector(self, entry: Entry) -> Tensor:
        """Norms of all ones would hide a kernel that ignores them."""
        if entry.name.endswith(HASH_TABLE):
            return super().vector(entry)
        generator = torch.Generator().manual_seed(zlib.crc32(entry.name.encode()))
        return super().vector(entry) + 0.2 * torch.randn(entry.shape, generator=generator)


def check_kernels(kernels: Kernels, reporter: Reporter) -> list[Difference]:
    tokens = range(_PROMPT_TOKENS + _DECODED_TOKENS)
    differences = []
    with reporter.task(f"Checking {kernels.name}", len(_CASES)) as advance:
        for config, scheme in _CASES:
            errors = operation_errors(_model(config, scheme), kernels, list(tokens), _PROMPT_TOKENS)
            differences += [Difference(name, scheme, error) for name, error in errors.items()]
            advance(1)
    return differences


def _model(config: dict[str, Any], scheme: str) -> RandomWeights:
    architecture = parse_architecture(Settings(config, "the doctor's model"))
    if scheme == "GGUF":
        return _Weights(architecture, _gguf_format)
    return _Weights(architecture, functools.partial(Recipe(scheme).format, architecture))


def _gguf_format(entry: Entry) -> Format:
    if entry.role in ("router", "vector"):
        return Format("float32")
    element = _GGUF_TYPES.get(entry.role, "mxfp4")
    return Format.of_blocks("q5_0" if entry.shape[1] % BLOCKS[element].weights else element)
