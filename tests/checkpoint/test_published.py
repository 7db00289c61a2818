"""Against published models: facts that are written down here, and their own files where at hand.

Those files are not ours to ship. They are looked for in `../shared/models` beside the checkout, or
in the folder that LOCALMLA_TEST_MODELS names, which has one `org--name` folder for each model.
"""

import itertools
import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from localmla.chat.request import ChatMessage
from localmla.chat.template import ChatTemplate, named_tokens, read_templates
from localmla.checkpoint.config import (
    claimed_mtp_layers,
    parse_architecture,
)
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.multimodal import TEXT_TYPES
from localmla.checkpoint.quantization import read_quantization
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import DTYPES, Span, Stored
from localmla.checkpoint.sources import read_architecture, read_config
from localmla.engine.cache.layout import bytes_per_token
from localmla.errors import InputError, ModelError
from localmla.quant.recipe import Recipe
from localmla.store.catalogue import catalogue
from tests.support import chatting
from tests.support.parity import check_parity
from tests.support.published import SHAPES
from tests.support.tiny import change_json, shrunk, write_model

NAMED_FOLDER = os.environ.get("LOCALMLA_TEST_MODELS")
MODELS = Path(NAMED_FOLDER or Path(__file__).parents[3] / "shared/models")
with_files = pytest.mark.skipif(
    not NAMED_FOLDER and not MODELS.is_dir(), reason="no published configs are at hand"
)


class Facts(NamedTuple):
    repository: str
    parameters: int  # without an MTP layer or padding, and with a tied head counted once
    context: int
    cache_bytes_per_token: int  # in bf16, without the layers that have a window
    a_tensor: tuple[str, tuple[int, ...]]  # of layer 3, by a name that is peculiar to the family


# By the names of `tests/support/published.py`.
FACTS = {
    "v2-lite": Facts(
        "deepseek-ai/DeepSeek-V2-Lite-Chat",
        *(15_706_484_224, 163_840, 27 * 576 * 2),
        ("mlp.shared_experts.up_proj", (2816, 2048)),
    ),
    "v3": Facts(
        "deepseek-ai/DeepSeek-V3.1",
        *(671_026_419_200, 163_840, 61 * 576 * 2),
        ("mlp.gate.e_score_correction_bias", (256,)),
    ),
    "v3.2": Facts(
        "deepseek-ai/DeepSeek-V3.2",
        *(671_877_944_064, 163_840, 61 * (576 + 128) * 2),
        ("self_attn.indexer.wq_b", (8192, 1536)),
    ),
    "v4-flash": Facts(
        "deepseek-ai/DeepSeek-V4-Flash-0731",
        *(284_334_567_511, 1_048_576, (21 * (512 + 128) // 4 + 20 * 512 // 64) * 2),  # a row a page
        ("attn.compressor.ape", (128, 512)),
    ),
    "glm-5.2": Facts(
        "zai-org/GLM-5.2",
        *(743_377_019_904, 1_048_576, (78 * 576 + 21 * 128) * 2),
        ("self_attn.kv_b_proj", (28672, 512)),
    ),
    "glm-5.3-flash": Facts(
        "zai-org/GLM-5.3-Flash",
        *(313_326_811_966, 1_048_576, 11 * (512 + 128 // 4) * 2),
        ("self_attn.kv_b_proj", (32768, 512)),
    ),
    "glm-4.7-flash": Facts(
        "zai-org/GLM-4.7-Flash",
        *(29_943_393_920, 202_752, 47 * 576 * 2),
        ("self_attn.kv_b_proj", (8960, 512)),
    ),
    "glm-4.5-air": Facts(
        "zai-org/GLM-4.5-Air",
        *(106_852_251_264, 131_072, 46 * 8 * 256 * 2),
        ("self_attn.q_proj.bias", (12288,)),
    ),
    "minicpm3": Facts(
        "openbmb/MiniCPM3-4B",
        *(4_073_875_968, 32_768, 62 * 288 * 2),
        ("self_attn.kv_a_proj_with_mqa", (288, 2560)),
    ),
    "minimax-m2": Facts(
        "MiniMaxAI/MiniMax-M2.7",
        *(228_689_764_864, 204_800, 62 * 8 * 256 * 2),
        ("block_sparse_moe.e_score_correction_bias", (256,)),
    ),
    "mixtral": Facts(
        "mistralai/Mixtral-8x7B-Instruct-v0.1",
        *(46_702_792_704, 32_768, 32 * 8 * 256 * 2),
        ("block_sparse_moe.experts.7.w2", (4096, 14336)),
    ),
    "qwen3-30b-a3b": Facts(
        "Qwen/Qwen3-30B-A3B",
        *(30_532_122_624, 40_960, 48 * 4 * 256 * 2),
        ("self_attn.k_norm.weight", (128,)),
    ),
    "qwen3-8b": Facts(
        "Qwen/Qwen3-8B",
        *(8_190_735_360, 40_960, 36 * 8 * 256 * 2),
        ("mlp.down_proj", (4096, 12288)),
    ),
    "llama-3.1-8b": Facts(
        "meta-llama/Llama-3.1-8B-Instruct",
        *(8_030_261_248, 131_072, 32 * 8 * 256 * 2),
        ("self_attn.k_proj", (1024, 4096)),
    ),
    "granite": Facts(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        *(1_334_628_352, 131_072, 24 * 8 * 128 * 2),
        ("block_sparse_moe.router.layer", (32, 1024)),
    ),
    "qwen3.6-35b-a3b": Facts(
        "Qwen/Qwen3.6-35B-A3B",
        *(34_660_610_688, 262_144, 10 * 2 * 512 * 2),
        ("mlp.shared_expert_gate", (1, 2048)),
    ),
    "qwen3-coder-next": Facts(
        "Qwen/Qwen3-Coder-Next",
        *(79_674_391_296, 262_144, 12 * 2 * 512 * 2),
        ("self_attn.q_proj", (8192, 2048)),
    ),
    "qwen3.8-27b": Facts(
        "Qwen/Qwen3.8-27B",
        *(26_895_998_464, 262_144, 16 * 4 * 512 * 2),
        ("self_attn.q_proj", (12288, 5120)),
    ),
    "qwen3.8-flash-next": Facts(
        "Qwen/Qwen3.8-Flash-Next",
        *(176_943_899_520, 262_144, 12 * (2 * 512 + 128 // 4) * 2),
        ("self_attn.indexer.index_qk_proj", (640, 2560)),
    ),
    "gpt-oss-20b": Facts(
        "openai/gpt-oss-20b",
        *(20_914_757_184, 131_072, 12 * 8 * 128 * 2),
        ("self_attn.sinks", (64,)),
    ),
    "gemma-4-26b-a4b": Facts(
        "google/gemma-4-26B-A4B-it",
        *(25_233_141_790, 262_144, 5 * 2 * 1024 * 2),
        ("router.per_expert_scale", (128,)),
    ),
    "gemma-4-31b": Facts(
        "google/gemma-4-31B-it",
        *(30_697_345_340, 262_144, 10 * 4 * 1024 * 2),
        ("layer_scalar", (1,)),
    ),
    "inkling-2-mini": Facts(
        "thinkingmachines/Inkling-2-Mini",
        *(26_065_933_824, 1_048_576, 8 * 8 * 256 * 2),
        ("attn.rel_logits_proj.proj", (16, 1024)),
    ),
    "nemotron-3-nano": Facts(
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        *(31_577_940_288, 262_144, 6 * 2 * 256 * 2),
        ("mixer.shared_experts.up_proj", (3712, 2688)),
    ),
    "nemotron-3-super": Facts(
        "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
        *(120_668_707_840, 262_144, 8 * 2 * 256 * 2),
        ("mixer.fc1_latent_proj", (1024, 4096)),
    ),
}
# The folders whose config runs, each with its shape in `tests/support/published.py` if it has one.
SUPPORTED = {
    "deepseek-ai--DeepSeek-V2-Lite-Chat": "v2-lite",
    "deepseek-ai--DeepSeek-V2": None,
    "deepseek-ai--DeepSeek-V3": "v3",
    "deepseek-ai--DeepSeek-V3.1": "v3",
    "deepseek-ai--DeepSeek-R1": "v3",
    "deepseek-ai--DeepSeek-V3.2": "v3.2",
    "deepseek-ai--DeepSeek-V4-Flash": "v4-flash",
    "deepseek-ai--DeepSeek-V4-Flash-0731": "v4-flash",
    "zai-org--GLM-5.2": "glm-5.2",
    "zai-org--GLM-5.3-Flash": "glm-5.3-flash",
    "QuantTrio--GLM-5-AWQ": None,
    "Qwen--Qwen3.8-Flash-Next": "qwen3.8-flash-next",
    "openbmb--MiniCPM3-4B": "minicpm3",
    "mistralai--Mixtral-8x7B-Instruct-v0.1": "mixtral",
    "Qwen--Qwen3-30B-A3B": "qwen3-30b-a3b",
    "Qwen--Qwen3-30B-A3B-FP8": "qwen3-30b-a3b",
    "zai-org--GLM-4.7-Flash": "glm-4.7-flash",
    "zai-org--GLM-4.5-Air": "glm-4.5-air",
    "MiniMaxAI--MiniMax-M2.7": "minimax-m2",
    "QuantTrio--MiniMax-M2-AWQ": "minimax-m2",
    "moonshotai--Moonlight-16B-A3B-Instruct": None,
    "moonshotai--Kimi-K2-Instruct": None,
    "moonshotai--Kimi-K2.5": None,
    "Qwen--Qwen3.5-35B-A3B": "qwen3.6-35b-a3b",
    "nvidia--Qwen3.6-35B-A3B-NVFP4": "qwen3.6-35b-a3b",
    "Qwen--Qwen3-Coder-Next": "qwen3-coder-next",
    "openai--gpt-oss-20b": "gpt-oss-20b",
    "google--gemma-4-26B-A4B-it": "gemma-4-26b-a4b",
    "nvidia--Gemma-4-26B-A4B-NVFP4": "gemma-4-26b-a4b",
    "thinkingmachines--Inkling-2-Mini": "inkling-2-mini",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron-3-nano",
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": "nemotron-3-nano",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": "nemotron-3-super",
}
PACKINGS = {
    "Qwen--Qwen3-30B-A3B-FP8": ("fp8", 8, 128),
    "MiniMaxAI--MiniMax-M2.7": ("fp8", 8, 128),
    "QuantTrio--MiniMax-M2-AWQ": ("awq", 4, 128),
    "moonshotai--Kimi-K2.5": ("compressed-tensors", 4, 32),
}
WITH_NO_TEMPLATE = {
    "deepseek-ai--DeepSeek-V4-Flash",
    "deepseek-ai--DeepSeek-V4-Flash-0731",
    "deepseek-ai--DeepSeek-V3.2",
    "zai-org--GLM-5.2",
    "zai-org--GLM-5.3-Flash",
    "QuantTrio--GLM-5-AWQ",
    "deepseek-ai--DeepSeek-V2",
    "Qwen--Qwen3-30B-A3B-FP8",
    "QuantTrio--MiniMax-M2-AWQ",
    "moonshotai--Kimi-K2.5",
    "nvidia--Qwen3.6-35B-A3B-NVFP4",
    "nvidia--Gemma-4-26B-A4B-NVFP4",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "thinkingmachines--Inkling-2-Mini",
}
USER = {"role": "user", "content": 'Is 1 < 2 & "é" 日本語?'}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."}, USER],
]


def architecture_of(shape):
    return parse_architecture(Settings(SHAPES[shape], "shape"))


def summary_of(model):
    """The shape and type of each tensor, from patterns such as `{0..39}` and `{3,7,11}`."""
    listed = {}
    for tensors in json.loads((MODELS / model / "tensors.summary.json").read_text())["tensors"]:
        pieces = re.split(r"\{([\d.,]+)\}", tensors["name"])
        for numbers in itertools.product(*map(_numbers, pieces[1::2])):
            listed["{}".join(pieces[::2]).format(*numbers)] = tensors
    return listed


def as_stored(summary):
    span = Span("model.safetensors")
    return {
        name: Stored(tuple(each["shape"]), DTYPES[each["dtype"]][0], None, span)
        for name, each in summary.items()
    }


def _numbers(pattern):
    first, dots, last = pattern.partition("..")
    return range(int(first), int(last) + 1) if dots else pattern.split(",")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_facts_that_are_written_down(shape):
    architecture, facts = architecture_of(shape), FACTS[shape]
    shapes = {entry.name: entry.shape for entry in Inventory(architecture)}
    assert sum(map(math.prod, shapes.values())) == facts.parameters
    assert architecture.max_context == facts.context
    assert bytes_per_token(architecture.cache_specs, "bfloat16") == facts.cache_bytes_per_token
    assert shapes[f"model.layers.3.{facts.a_tensor[0]}"] == facts.a_tensor[1]


def installed_bytes(architecture, mtp_layers):
    """Beside int4, MXFP4 has a quarter of a bit less, and a sixth of Inkling's 4 more."""
    experts = sum(math.prod(e.shape) for e in Inventory(architecture) if e.role == "expert")
    saved = dict.fromkeys(("gpt_oss", "deepseek_v4"), experts // 32)
    saved["inkling2_loop"] = -experts // 12
    return Recipe().installed_bytes(architecture, mtp_layers) - saved.get(architecture.family, 0)


def test_the_catalogues_sizes_follow_from_the_shapes():
    listings = {listing.repository: listing for listing in catalogue().values()}
    listed = [shape for shape, facts in FACTS.items() if facts.repository in listings]
    assert len(listed) >= 10
    for shape in listed:
        with_mtp = ("v3", "glm-4.7-flash", "glm-4.5-air", "qwen3.6-35b-a3b", "qwen3.8-27b")
        with_mtp += ("v3.2", "glm-5.2", "glm-5.3-flash", "qwen3.8-flash-next")
        size = installed_bytes(architecture_of(shape), int(shape in with_mtp))
        assert listings[FACTS[shape].repository].installed_gb == pytest.approx(size / 1e9, rel=0.02)


@with_files
@pytest.mark.parametrize("model", SUPPORTED)
def test_a_tiny_model_with_the_real_settings(model, tmp_path):
    config, architecture = read_config(MODELS / model).values, read_architecture(MODELS / model)
    assert architecture.stored_numbers[-1] == config["num_hidden_layers"]
    # transformers goes by model_type alone, which MiniMax's AWQ copy borrows from Mixtral.
    model_type = TEXT_TYPES.get(architecture.family, architecture.family)
    reference = write_model(tmp_path, shrunk({**config, "model_type": model_type}))
    change_json(tmp_path / "config.json", model_type=config["model_type"])
    check_parity(tmp_path, reference)


@with_files
@pytest.mark.parametrize("model", [model for model, shape in SUPPORTED.items() if shape])
def test_the_benchmarks_shapes_are_the_real_ones(model):
    ours, real = architecture_of(SUPPORTED[model]), read_architecture(MODELS / model)
    assert list(Inventory(ours)) == list(Inventory(real)) and ours.mixture == real.mixture
    assert [(r.width, r.theta) for r in ours.ropes] == [(r.width, r.theta) for r in real.ropes]
    assert ours.cache_specs == real.cache_specs and ours.visits == real.visits


@with_files
@pytest.mark.parametrize("model", PACKINGS)
def test_real_quantization_configs(model):
    method, [scheme], *_ = read_quantization(MODELS / model, read_config(MODELS / model))
    assert (method, scheme.bits, scheme.group) == PACKINGS[model]


@with_files
def test_every_other_config_is_refused_by_its_type():
    others = [path for path in MODELS.glob("*/config.json") if path.parent.name not in SUPPORTED]
    assert others
    for path in others:
        with pytest.raises(ModelError, match=json.loads(path.read_text())["model_type"]):
            read_architecture(path.parent)


@with_files
def test_a_config_with_no_model_type():
    folder = MODELS / "openbmb--MiniCPM3-4B"
    untyped = parse_architecture(Settings.read(folder / "config.no_model_type.json"))
    assert untyped == read_architecture(folder)


@with_files
@pytest.mark.parametrize(
    "model",
    ["deepseek-ai--DeepSeek-V2-Lite-Chat", "deepseek-ai--DeepSeek-V3", "zai-org--GLM-4.7-Flash"],
)
def test_the_inventory_is_the_real_list_of_tensors(model):
    real = {
        name.removesuffix(".weight"): tuple(tensor["shape"])
        for name, tensor in summary_of(model).items()
        if not name.endswith("_scale_inv")
    }
    inventory = Inventory(read_architecture(MODELS / model))
    entries, extra = list(inventory), len(inventory.architecture.layers)
    if f"model.layers.{extra}.eh_proj" in real:
        entries += [*inventory.layer(extra), *inventory.mtp_tables(extra)]
    assert {entry.name.removesuffix(".weight"): entry.shape for entry in entries} == real


@with_files
def test_deepseek_v4_opens_as_it_is_published():
    """With fp4 experts, the rest in fp8, integer tables and a drafter, which is not read."""
    model = "deepseek-ai--DeepSeek-V4-Flash-0731"
    checkpoint = Checkpoint(MODELS / model, as_stored(summary_of(model)))
    entries = checkpoint.inventory.expert(5, 7).down, checkpoint.inventory.mixer(2)["wo_a"]
    assert [checkpoint.format(entry).element for entry in entries] == ["mxfp4", "fp8"]
    assert all(map(checkpoint.keeps_values, entries)) and not checkpoint.mtp_layers


@with_files
def test_the_first_deepseek_v4_opens_with_its_mtp_layer():
    """Only its total is public. All but the parts below have the shapes of the later one's."""
    listed = summary_of("deepseek-ai--DeepSeek-V4-Flash-0731")
    own = re.compile(r"mtp\.(?!0\.(attn|ffn|hc_attn|hc_ffn))")
    parts = {name: each for name, each in listed.items() if not own.match(name)}
    parts |= {f"mtp.0.{name}": listed[name] for name in listed if name.startswith("hc_head")}
    parts |= {f"mtp.0.{name}.weight": listed["norm.weight"] for name in ("norm", "enorm", "hnorm")}
    for name in ("mtp.0.e_proj", "mtp.0.h_proj"):
        parts[f"{name}.weight"] = {"shape": (4096, 4096), "dtype": "F8_E4M3"}
        parts[f"{name}.scale"] = {"shape": (32, 32), "dtype": "F8_E8M0"}
    checkpoint = Checkpoint(MODELS / "deepseek-ai--DeepSeek-V4-Flash", as_stored(parts))
    assert len(parts) == 69_187 and checkpoint.mtp_layers == range(43, 44)


@with_files
def test_the_catalogues_sizes():
    checked = 0
    for listing in catalogue().values():
        folder = MODELS / listing.repository.replace("/", "--")
        if (folder / "config.json").is_file():
            extra = claimed_mtp_layers(read_config(folder))
            size = installed_bytes(read_architecture(folder), extra)
            assert listing.installed_gb == pytest.approx(size / 1e9, rel=0.005)
            checked += 1
    assert checked >= 12


@with_files
@pytest.mark.parametrize("model", sorted(SUPPORTED.keys() - WITH_NO_TEMPLATE))
def test_templates_render_as_in_transformers(model):
    folder = MODELS / model
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", **named_tokens(config)}
    others = [path.read_text() for path in folder.glob("chat_template.*.jinja")]
    rendered = 0
    sources = [*read_templates(folder, config).values(), *others]
    for source, chat in itertools.product(sources, CHATS):
        template = ChatTemplate(source, tokens)
        try:
            [expected], _ = render_jinja_template(
                [chat], chat_template=source, add_generation_prompt=True, **tokens
            )
        except Exception:
            with pytest.raises((InputError, ModelError)):
                template.render(chat)
        else:
            assert template.render(chat) == expected
            rendered += 1
    assert rendered >= len(CHATS)


# The template, its markup, what the model writes before its calls, and whether that is kept.
TOOL_TEMPLATES = [
    ("deepseek-ai--DeepSeek-R1", "DeepSeekR1", "hm\n</think>\n\n", False),
    ("deepseek-ai--DeepSeek-V3", "DeepSeekR1", "Let me see.", True),
    ("deepseek-ai--DeepSeek-V3.1", "DeepSeekV31", "Let me see.", True),
    ("deepseek-ai--DeepSeek-V2-Lite-Chat", "Taught", " ", True),
    ("mistralai--Mixtral-8x7B-Instruct-v0.1", "Taught", " Let me see.\n", True),
    ("moonshotai--Kimi-K2-Instruct", "Kimi", "Let me see.", True),
    ("moonshotai--Moonlight-16B-A3B-Instruct", "Taught", "", True),
    ("openbmb--MiniCPM3-4B", "Taught", "", True),
    (
        "openbmb--MiniCPM3-4B/chat_template.tools.jinja",
        "MiniCpm3",
        "<|thought_start|>\nhm\n<|thought_end|>\n",
        True,
    ),
    ("Qwen--Qwen3-30B-A3B", "Qwen3", "<think>\nhm\n</think>\n\nLet me see.\n", True),
    ("zai-org--GLM-4.7-Flash", "Glm", "hm</think>Let me see.", True),
]


@with_files
@pytest.mark.parametrize(("model", "family", "preamble", "kept"), TOOL_TEMPLATES)
def test_a_tool_round_trip_in_the_real_template(model, family, preamble, kept, tmp_path):
    if (path := MODELS / model).is_file():
        source = path.read_text()
    else:
        config = Settings.read(path / "tokenizer_config.json", optional=True)
        source = read_templates(path, config)["default"]
    processor, tools = chatting.processor_for(tmp_path, source), [chatting.WEATHER, chatting.CLOCK]
    messages = [ChatMessage("system", "Be brief."), chatting.USER]
    said = preamble + chatting.WRITTEN[family]
    reply = chatting.answer(processor, messages=messages, tools=tools, script=said)
    assert reply.calls == chatting.CALLS and ("hm" in reply.reasoning) == ("hm" in preamble)
    before = chatting.prompt_of(processor, *messages, tools=tools)
    messages += [reply.message, *chatting.results_for(reply.message)]
    after = chatting.prompt_of(processor, *messages, tools=tools)
    assert after.startswith(before + said) == kept
    # A second round, and then roles that do not take turns.
    last = chatting.prompt_of(
        processor, *messages, *messages[2:], *[chatting.USER] * 2, tools=tools
    )
    counts = {"Be brief.": 1, "Looks at the sky.": 1, "Result id-1.": 2, "Oslo": 5}
    assert {part: last.count(part) for part in counts} == counts
