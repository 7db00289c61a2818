"""Small models in each family and scheme, wide enough for whole blocks of fp8."""

import torch

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.cli import localmla_here
from tests.support.engines import eager_copy
from tests.support.tiny import tiny, write_model, write_tokenizer

FAMILIES = (
    "v2-lite",
    "v3",
    "kimi",
    "glm-4.7-flash",
    "minicpm3",
    "mixtral",
    "qwen3-30b-a3b",
    "granite",
    "glm-4.5-air",
    "minimax-m2",
    "llama-3.1-8b",
    "qwen3-8b",
    "qwen3.6-35b-a3b",
    "qwen3-coder-next",
    "qwen3.8-27b",
    "gpt-oss-20b",
    "gemma-4-26b-a4b",
    "gemma-4-31b",
    "inkling-2-mini",
    "nemotron-3-nano",
    "qwen3.8-flash-next",
    "v3.2",
    "glm-5.2",
    "v4-flash",
)
# transformers loses the floats that it must join, such as a table's shards, beside packed weights.
ONLY_AS_FLOATS = ("qwen3.8-flash-next",)
SCHEMES = ("int4", "int4-g64", "int4-g128", "w8a8", "fp8", "nf4", "none")
TOKENS = list(range(3, 250, 9))


def quantized(folder, family, scheme):
    config = tiny("v3", model_type="kimi_k2") if family == "kimi" else tiny(family)
    config.update(hidden_size=128, intermediate_size=256)
    if "inkling" not in family and "nemotron" not in family:  # whose layers are listed
        config.update(num_hidden_layers=2)
    config.update({"moe_intermediate_size": 128} if "moe_intermediate_size" in config else {})
    if "linear_key_head_dim" in config:
        config.update(full_attention_interval=2, linear_key_head_dim=128, linear_value_head_dim=128)
        config.update({"shared_expert_intermediate_size": 128} if "num_experts" in config else {})
    config.update({"ple_layer_ids": [1]} if "ple_layer_ids" in config else {})
    config.update({"intermediate_size": 128} if family == "v4-flash" else {})  # an alias there
    config.update({"v_head_dim": 32} if family == "minicpm3" else {})
    config.update({"rms_norm_eps": 0.5} if family == "granite" else {})  # large enough to count
    write_model(folder / "source", config, torch.bfloat16)
    write_tokenizer(folder / "source")
    scheme, _, group = scheme.partition("-g")
    flags = ["--scheme", scheme, *(["--group-size", group] if group else [])]
    localmla_here("quantize", folder / "source", "--out", folder / "model", *flags, "--json").json()
    return folder / "model"


def exported(model):
    localmla_here("export", model, "--out", model.parent / "export", "--json").json()
    return model.parent / "export"


def fp32_logits(folder):
    """By the reference kernels, which round no activations."""
    engine = start_engine(Checkpoint(folder), Options("cpu", context=256), Reporter())
    return Engine(eager_copy(engine.runner, ReferenceKernels())).logits(TOKENS)
