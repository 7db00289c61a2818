"""The smallest models that other tools take, with weights that their names decide."""

import hashlib
import json
import random
import zlib
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from localmla.checkpoint.config import MTP_KEYS, parse_architecture
from localmla.checkpoint.inventory import HASH_TABLE, Inventory
from localmla.checkpoint.settings import Settings
from localmla.formats.matrix import Matrix
from localmla.quant.compressed import quantization_config, tensors_of
from localmla.quant.rounding import quantize
from tests.support.published import KDA_RULES, SHAPES, with_layers

FIXTURES = Path(__file__).parents[1] / "fixtures/sources"
SHARDS = 8
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "head_dim": 16,
    "rotary_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 0,
    "n_routed_experts": 2,
    "n_shared_experts": 1,
    "num_experts": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "n_group": 1,
    "topk_group": 1,
    "top_k_experts": 1,
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "swa_head_dim": 16,
    "d_rel": 4,
    "rel_extent": 20,
    "sliding_window_size": 9,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 64,
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 53,
    "eos_token_id": 5,
    "index_n_heads": 6,
    "index_head_dim": 64,
    "index_topk": 12,
    "o_groups": 2,
    "o_lora_rank": 32,
}


def micro(shape, **changes):
    config = {k: v for k, v in SHAPES[shape].items() if k != "quantization_config"}
    config.update({key: size for key, size in _SIZES.items() if config.get(key)})
    config.update(vocab_size=8, num_attention_heads=2, num_key_value_heads=1)
    config.update(num_hidden_layers=1, num_nextn_predict_layers=0)
    if "kv_lora_rank" in config:
        config.update(num_key_value_heads=2, v_head_dim=16)
    if "index_kpool" in config:
        config["linear_attn_config"] = {"num_heads": 2, "head_dim": 32, **KDA_RULES}
    if config.keys() & {"loop_config", "hybrid_override_pattern", "index_kpool"}:
        layers = changes.pop("num_hidden_layers", 1)
        config = with_layers({**config, "num_hidden_layers": 0}, layers)
    if "loop_config" in config:
        config.update(swa_num_attention_heads=2, swa_num_key_value_heads=1)
        config["unpadded_vocab_size"] = changes.get("vocab_size", config["vocab_size"])
        config["loop_config"]["gate_rank"] = 4
    if "compress_ratios" in config:
        config.update(head_dim=64, sliding_window=9, index_topk=4, compress_ratios=[4, 128, 0])
    if "ple_layer_ids" in config:
        config.update(ple_layer_ids=[1], split_ngram_parts=2, ngram_size=2, ple_conv_kernel_size=4)
    if "moe_latent_size" in config:
        config["moe_latent_size"] = 64
    return {**config, **changes}


def inventory_of(config):
    return Inventory(parse_architecture(Settings(config, "config.json")))


def entries_of(config):
    inventory = inventory_of(config)
    entries = list(inventory)
    layer = len(inventory.architecture.layers)
    if any(map(config.get, MTP_KEYS)):
        entries += inventory.layer(layer)
        entries += [] if inventory.architecture.mtp_apart else inventory.mtp_tables(layer)
    return entries


def weights_of(entry):
    """From numpy's old generator, whose numbers never change."""
    noise = np.random.RandomState(zlib.crc32(entry.name.encode())).randn(*entry.shape)
    if entry.name.endswith(HASH_TABLE):  # for a model with one expert more than a token picks
        count = entry.shape[1] + 1
        return torch.from_numpy((noise[:, :1] * 100 // 1 + np.arange(count - 1)) % count).half()
    weights = 1 + noise / 5 if entry.role == "vector" else noise * entry.shape[-1] ** -0.5
    return torch.from_numpy(weights).half()


def tensors_for(config):
    return {
        entry.name if entry.role == "vector" else f"{entry.name}.weight": weights_of(entry)
        for entry in entries_of(config)
    }


def write_folder(folder, config, packed=None):
    """Plain weights, but for the modules that have tensors in `packed`."""
    packed = packed or {}
    replaced = {name.split(".weight")[0].removesuffix(".qweight") + ".weight" for name in packed}
    plain = {name: t for name, t in tensors_for(config).items() if name not in replaced}
    if any(".experts.gate_up_proj" in name for name in packed):
        plain = {name: tensor for name, tensor in plain.items() if ".experts." not in name}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({**plain, **packed}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shard(number):
    return f"model-{number:05}-of-{SHARDS:05}.safetensors"


def scatter(folder, tensors=None):
    """Into shards, with no regard for layers or for what belongs together."""
    whole = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in (tensors or whole).items()}
    (folder / "model.safetensors").unlink()
    names = sorted(tensors)
    random.Random(0).shuffle(names)
    places = {name: shard(index % SHARDS + 1) for index, name in enumerate(names)}
    for file in set(places.values()):
        save_file({n: tensors[n] for n in names if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def digest(weights):
    """Of the values in fp16, in which AWQ's and GPTQ's tools expand them. Zero has no sign."""
    return hashlib.sha256((weights.half() + 0).contiguous().numpy()).hexdigest()[:16]


# The later families have their files in `tests/fixtures/gguf`.
GGUF_MODELS = {
    **{shape: micro(shape) for shape in SHAPES if (FIXTURES / f"{shape}.gguf").exists()},
    "v2-lite": micro("v2-lite", num_hidden_layers=2, first_k_dense_replace=1),
    "glm-4.7-flash": micro("glm-4.7-flash", num_nextn_predict_layers=1),
    "glm-4.5-air": micro("glm-4.5-air", num_nextn_predict_layers=1, use_qk_norm=True),
    "llama-3.1-8b": micro("llama-3.1-8b", attention_bias=True),
}
PACKED_MODEL = micro("mixtral", hidden_size=64, intermediate_size=64)
OUTPUT = inventory_of(PACKED_MODEL).mixer(0)["o_proj"]  # which every case has packed
FP4_CASES = json.loads((FIXTURES / "fp4.json").read_text())
CASES = json.loads((FIXTURES / "packed.json").read_text()) | FP4_CASES


def fixture_tensors(case):
    tensors = load_file(FIXTURES / f"{'fp4' if case in FP4_CASES else 'packed'}.safetensors")
    return {n.split("/")[1]: t.clone() for n, t in tensors.items() if n.startswith(f"{case}/")}


def read_all(checkpoint):
    """Each matrix in float32, after a check that it is one that the kernels take."""
    weights = {}
    for entry in filter(checkpoint.__contains__, entries_of(checkpoint.config.values)):
        matrix, format = checkpoint.matrix(entry), checkpoint.format(entry)
        assert matrix.format == format
        if format.quantized:
            assert entry.shape[1] % 32 == 0 and format.group >= 32 and format.group.bit_count() == 1
            room = Matrix.over(torch.empty(matrix.layout.nbytes, dtype=torch.uint8), matrix.layout)
            for own, due in zip(matrix.parts, room.parts, strict=True):
                assert own is due is None or (own.shape, own.dtype) == (due.shape, due.dtype)
        if format.ordered:
            assert sorted(matrix.order.tolist()) == list(range(entry.shape[1]))
        weights[entry] = matrix.expand()
        assert weights[entry].shape == entry.shape
    return weights


def rounded(weights, format):
    """In any format. Zeros and order are arbitrary, but the same for matrices of one shape."""
    if not format.quantized:
        return Matrix.plain(weights.to(getattr(torch, format.element)))
    generator, order = torch.Generator().manual_seed(0), None
    if format.ordered:
        order = torch.randperm(weights.shape[1], generator=generator).int()
        weights = weights[:, order]
    columns = weights.shape[1]
    if format.integer and not format.has_trellis and format.group < columns:
        # `quantize` takes whole groups
        weights = torch.nn.functional.pad(weights, (0, -columns % format.group))
    matrix = quantize(weights, format._replace(zeros=False, ordered=False))
    codes = matrix.codes[:, : columns * format.bits // 32]
    zeros = torch.randint(-1, 2, matrix.scales.shape, generator=generator) + 2 ** (format.bits - 1)
    return Matrix(codes, matrix.scales, format, zeros.byte() if format.zeros else None, order)


def store(folder, config, matrices):
    tensors = {name: t for e, m in matrices.items() for name, t in tensors_of(e, m).items()}
    quantization = quantization_config({entry: m.format for entry, m in matrices.items()})
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({**config, "quantization_config": quantization or None})
    )
    return folder
