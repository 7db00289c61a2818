"""Tiny random models, built by transformers, which is the reference for their maths."""

import json
import re
import sys

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.published import KDA_RULES, SHAPES, with_layers

CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMALL = {
    "vocab_size": 261,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 3,
    "top_k_experts": 3,
    "shared_expert_intermediate_size": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "unpadded_vocab_size": 261,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 32,
    "sliding_window_size": 9,
    "rel_extent": 40,
    "log_scaling_n_floor": 16,
    "qk_l2_clip_threshold": 5.5,  # about half of the vectors are longer
    "rel_l2_clip_threshold": 4.0,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
    "hc_lowrank": 32,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 300,
    "split_ngram_parts": 4,
    "index_n_heads": 8,
    "index_head_dim": 96,
    "index_topk": 24,
    "index_skip_topk_offset": 1,
    "index_topk_freq": 2,
}


def shrunk(config, **changes):
    """A published config with small sizes. Its rope, scales and router stay as they are."""
    small = {**config, **{key: size for key, size in _SMALL.items() if config.get(key)}}
    if config.keys() & {"full_attention_interval", "mamba_num_heads", "loop_config"}:
        layers = changes.pop("num_hidden_layers", _SMALL["num_hidden_layers"])
        small = with_layers({**small, "num_hidden_layers": 0}, layers)
    if "loop_config" in config:
        small.update(vocab_size=264, intermediate_size=32)
        small["loop_config"]["gate_rank"] = 16
    small["num_key_value_heads"] = 4 if "kv_lora_rank" in config else 2
    for key in ("n_routed_experts", "num_experts", "num_local_experts"):
        if config.get(key):
            small[key] = 24 if config.get("n_group", 1) > 1 else 6
    if "attn_type_list" in config:
        small["attn_type_list"] = config["attn_type_list"][: _SMALL["num_hidden_layers"]]
    if config["model_type"] in ("gpt_oss", "gemma4_text"):
        small["sliding_window"] = 9
    if "mrope_section" in config.get("rope_parameters", {}):
        small["rope_parameters"] = {**config["rope_parameters"], "mrope_section": [2, 1, 1]}
    if "layer_types" in config:
        small["layer_types"] = config["layer_types"][-_SMALL["num_hidden_layers"] :]
    if "rotary_dim" in config:
        small["rotary_dim"] = _SMALL["head_dim"] * config["rotary_dim"] // config["head_dim"]
    if config["model_type"] == "deepseek_v4":
        small.update(num_key_value_heads=1, head_dim=32, o_groups=2, o_lora_rank=32, index_topk=6)
        small.update(compress_ratios=[4, 128, 0], compress_rate_hca=8, num_hash_layers=1)
        small.update(sliding_window=9, expert_dtype=None, qk_rope_head_dim=8)
    if config["model_type"] == "minicpm3":
        small["v_head_dim"] = 16
    if config["model_type"] in ("glm4_moe_lite", "glm_moe_dsa"):
        small.update(rms_norm_eps=1e-6, n_group=1, topk_group=1)  # see latent_eps
    for key in ("quantization_config", "auto_map", "indexer_types", "mlp_layer_types"):
        small.pop(key, None)
    if "index_kpool" in config:
        small["linear_attn_config"] = {"num_heads": 4, "head_dim": 32, **KDA_RULES}
        layers = changes.pop("num_hidden_layers", _SMALL["num_hidden_layers"])
        small = with_layers({**small, "num_hidden_layers": 0, "qk_nope_head_dim": 32}, layers)
    return {**small, "pad_token_id": None, "bos_token_id": 256, "eos_token_id": 258, **changes}


def tiny(shape, **changes):
    return shrunk(SHAPES[shape], **changes)


def steady(shape, **changes):
    """For comparing roundings, which loops and the flips of a scaled router's picks amplify."""
    config = tiny(shape, **changes, **{"num_hidden_layers": 2} if "inkling" in shape else {})
    if config.get("route_scale", config.get("routed_scaling_factor", 1)) >= 5:
        config["num_experts_per_tok"] = config["n_routed_experts"]
    return config


def new_model(config):
    """In float32. GLM-5.3 has no class for its text model alone."""
    settings = json.loads(json.dumps(config))
    family = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    loader = transformers.AutoModelForCausalLM
    if family == "glm5_next_text":
        vision = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 16)
        vision.update(depth=1, num_heads=2, projection_intermediate_size=16)
        family, settings = "glm5_next", {"text_config": settings, "vision_config": vision}
        loader = transformers.AutoModelForImageTextToText
    theirs = transformers.AutoConfig.for_model(family, **settings)
    return loader.from_config(theirs, dtype=torch.float32)


def write_model(folder, config, dtype=torch.float32, **saving):
    """Returns the reference model, in float32."""
    model, family = new_model(config), config["model_type"]
    randomize(model, family, dtype)
    break_ties_in_order(model)
    weights = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
    }
    if config.get("tie_word_embeddings", family == "minicpm3"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model.save_pretrained(folder, state_dict=weights, **saving)
    write_json(folder / "config.json", config)
    (folder / "generation_config.json").unlink()
    return model.eval()


def break_ties_in_order(model):
    """An indexer's ReLU gives many scores of 0. Left alone, transformers picks any of those."""
    module = sys.modules[type(model).__module__]
    if select := getattr(module, "select_topk_indices", None):
        select.__defaults__ = (True,)


def randomize(model, family, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # with some experts twice, as after pruning
            tensor.random_(model.config.n_routed_experts, generator=generator)
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(_random_tensor(name, noise, family).to(dtype))


def _random_tensor(name, noise, family):
    """No norm, bias, sink or decay is 0 or 1, and each is large enough to show in the logits."""
    if name.endswith(("forget_gate.A_log", "forget_gate.dt_bias")):  # a decay for each channel
        return noise * 0.3 if name.endswith("A_log") else noise * 2 - 4
    if name.endswith("A_log"):  # from a memory of a token or two to one of hundreds
        return noise * 0.2 + torch.linspace(-5, 0, len(noise))
    if name.endswith("sinks"):
        return noise + 1
    if name.endswith("gate_up_proj_bias"):  # so that some values are clamped
        return noise * 4
    if name.endswith((".query", "norm.scale")):  # Inkling's, which would vanish as a matrix's
        return noise * 0.2 + 1 if name.endswith("scale") else noise
    if family.startswith(("deepseek_v4", "glm5")) and re.search(r"mlp\..*_proj", name):
        noise = noise / 30 if "down" in name else noise * 6  # so that some values are clamped
    if name.endswith(("position_bias", "_ape")):
        return noise
    if noise.ndim > 1:
        return noise * noise.shape[-1] ** -0.5
    centred = family.startswith(("qwen3_5", "qwen3_next", "qwen4")) and ".linear_attn." not in name
    return noise * 0.2 + (0 if name.endswith("bias") or centred else 1)


def write_tokenizer(folder):
    """A token for each byte, then the controls."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "add_bos_token": True}
    write_json(folder / "tokenizer_config.json", {**config, "chat_template": TEMPLATE})


def write_json(path, document):
    path.write_text(json.dumps(document, indent=2))


def change_json(path, **changes):
    write_json(path, {**json.loads(path.read_text()), **changes})


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()
