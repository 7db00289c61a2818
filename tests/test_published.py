"""Against the configs and templates of published models, where a copy is at hand.

LOCALMLA_TEST_MODELS names a folder with one `org--name` folder for each.
"""

import itertools
import json
import os
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.shapes import SHAPES
from localmla.chat.ask import ChatMessage
from localmla.chat.template import ChatTemplate, named_tokens, read_template
from localmla.checkpoint.config import parse_architecture, read_architecture
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.settings import Settings
from localmla.errors import InputError, ModelError
from localmla.quant.recipe import Recipe
from localmla.store.catalogue import catalogue
from tests.support import chatting
from tests.support.tiny import shrunk, write_model
from tests.test_families import check_parity

MODELS = Path(os.environ.get("LOCALMLA_TEST_MODELS", Path(__file__).parents[2] / "shared/models"))
pytestmark = pytest.mark.skipif(not MODELS.is_dir(), reason="no published configs are at hand")
SUPPORTED = {
    "deepseek-ai--DeepSeek-V2-Lite-Chat": "v2-lite",
    "deepseek-ai--DeepSeek-V2": None,
    "deepseek-ai--DeepSeek-V3": "v3",
    "deepseek-ai--DeepSeek-V3.1": "v3",
    "deepseek-ai--DeepSeek-R1": "v3",
    "openbmb--MiniCPM3-4B": "minicpm3",
    "mistralai--Mixtral-8x7B-Instruct-v0.1": "mixtral",
    "Qwen--Qwen3-30B-A3B": "qwen3-30b-a3b",
    "zai-org--GLM-4.7-Flash": "glm-4.7-flash",
    "moonshotai--Moonlight-16B-A3B-Instruct": None,
    "moonshotai--Kimi-K2-Instruct": None,
}
USER = {"role": "user", "content": 'Is 1 < 2 & "é" 日本語?'}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."}, USER],
]


@pytest.mark.parametrize("model", SUPPORTED)
def test_a_tiny_model_with_the_real_settings(model, tmp_path):
    config = json.loads((MODELS / model / "config.json").read_text())
    assert len(read_architecture(MODELS / model).layers) == config["num_hidden_layers"]
    check_parity(tmp_path, write_model(tmp_path, shrunk(config)))


@pytest.mark.parametrize("model", [model for model, shape in SUPPORTED.items() if shape])
def test_the_benchmarks_shapes_are_the_real_ones(model):
    ours = parse_architecture(Settings(SHAPES[SUPPORTED[model]], "shape"))
    real = read_architecture(MODELS / model)
    assert list(Inventory(ours)) == list(Inventory(real)) and ours.mixture == real.mixture


def test_a_config_with_no_model_type():
    folder = MODELS / "openbmb--MiniCPM3-4B"
    untyped = parse_architecture(Settings.read(folder / "config.no_model_type.json"))
    assert untyped == read_architecture(folder)


@pytest.mark.parametrize(
    "path", sorted(MODELS.glob("*/tensors.summary.json")), ids=lambda p: p.parent.name
)
def test_the_inventory_is_the_real_list_of_tensors(path):
    real = {}
    for tensors in json.loads(path.read_text())["tensors"]:
        pieces = re.split(r"\{(\d+)\.\.(\d+)\}", tensors["name"])
        ranges = (
            range(int(a), int(b) + 1) for a, b in zip(pieces[1::3], pieces[2::3], strict=True)
        )
        for numbers in itertools.product(*ranges):
            name = "{}".join(pieces[::3]).format(*numbers)
            if not name.endswith("_scale_inv"):
                real[name.removesuffix(".weight")] = tuple(tensors["shape"])
    inventory = Inventory(read_architecture(path.parent))
    entries, extra = list(inventory), len(inventory.architecture.layers)
    if f"model.layers.{extra}.eh_proj" in real:
        entries += [*inventory.layer(extra), *inventory.mtp_tables(extra)]
    assert {entry.name.removesuffix(".weight"): entry.shape for entry in entries} == real


def test_the_catalogues_sizes():
    checked = 0
    for listing in catalogue().values():
        if (folder := MODELS / listing.repository.replace("/", "--")).is_dir():
            extra = Settings.read(folder / "config.json").whole("num_nextn_predict_layers", 0, 0)
            size = Recipe().installed_bytes(read_architecture(folder), extra)
            assert listing.installed_gb == pytest.approx(size / 1e9, rel=0.005)
            checked += 1
    assert checked >= 9


@pytest.mark.parametrize("model", sorted(SUPPORTED.keys() - {"deepseek-ai--DeepSeek-V2"}))
def test_templates_render_as_in_transformers(model):
    folder = MODELS / model
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", **named_tokens(config)}
    others = [path.read_text() for path in folder.glob("chat_template.*.jinja")]
    rendered = 0
    for source, chat in itertools.product([read_template(folder, config), *others], CHATS):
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


@pytest.mark.parametrize(("model", "family", "preamble", "kept"), TOOL_TEMPLATES)
def test_a_tool_round_trip_in_the_real_template(model, family, preamble, kept, tmp_path):
    if (path := MODELS / model).is_file():
        source = path.read_text()
    else:
        source = read_template(path, Settings.read(path / "tokenizer_config.json", optional=True))
    asker, tools = chatting.asker_for(tmp_path, source), [chatting.WEATHER, chatting.CLOCK]
    messages = [ChatMessage("system", "Be brief."), chatting.USER]
    said = preamble + chatting.WRITTEN[family]
    reply = chatting.answer(asker, messages=messages, tools=tools, script=said)
    assert reply.calls == chatting.CALLS and ("hm" in reply.reasoning) == ("hm" in preamble)
    before = chatting.prompt_of(asker, *messages, tools=tools)
    messages += [reply.message, *chatting.results_for(reply.message)]
    after = chatting.prompt_of(asker, *messages, tools=tools)
    assert after.startswith(before + said) == kept
    # A second round, and then roles that do not take turns.
    last = chatting.prompt_of(asker, *messages, *messages[2:], *[chatting.USER] * 2, tools=tools)
    counts = {"Be brief.": 1, "Looks at the sky.": 1, "Result id-1.": 2, "Oslo": 5}
    assert {part: last.count(part) for part in counts} == counts
