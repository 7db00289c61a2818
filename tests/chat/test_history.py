"""No history makes rendering fail, and none of its text is lost."""

import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest

from localmla.chat import sandbox
from localmla.chat.history import NO_RESULT
from localmla.chat.request import Call, ChatMessage, GenerationRequest
from localmla.chat.template import read_templates
from localmla.checkpoint.settings import Settings
from tests.chat.test_prompt import CALLED, NATIVE, STRICT
from tests.support.chatting import (
    CLOCK,
    MARKUP_TOKENS,
    USER,
    WEATHER,
    WRITTEN,
    processor_for,
    prompt_of,
    template_for,
)
from tests.support.tiny import CONTROLS, TEMPLATE

MODELS = Path(os.environ.get("LOCALMLA_TEST_MODELS", Path(__file__).parents[3] / "shared/models"))
NAMED = NATIVE.replace("{{ m.role }}", "{{ m.name or m.role }}")
# Each has a habit of a published template, so that a clone tests those too.
FUSSY = {
    "native": NATIVE,
    "named": NAMED,
    "takes turns": STRICT,
    "drops later system messages": NATIVE.replace(
        "in messages", "in messages if m.role != 'system' or m == messages[0]"
    ),
    "drops stray results": NATIVE.replace(
        "{{ m.content }}",
        "{{ m.content if m.role != 'tool' or (not loop.first and "
        "(loop.previtem.tool_calls or loop.previtem.role == 'tool')) }}",
    ),
    "needs a question": "{% for m in messages if m.role == 'user' and "
    "not m.content.startswith('<tool_response>') %}{% else %}{{ raise_exception('Ask.') }}"
    "{% endfor %}" + TEMPLATE,
    **{family: template_for(family) for family in WRITTEN},
}
ODD_TEXTS = [
    *("", " \n", "\0", "\ud83d", "a\udc00b", "\ufdd0", "{{ 1 }}", "{%", '"', "\\"),
    *("<think>", "</think>", "<think>a</think>", "<|im_end|>", "<|im_end|", "<tool_call>"),
    *("<tool_response>a</tool_response>", "<|channel|>analysis<|message|>"),
]
ODD_ARGUMENTS = [
    *("", "null", "7", "{}", "NaN", '{"a": NaN}', '{"a": 1e999}', '{"": null}', '{"a": "\\ud83d"}'),
    *('{"items": 1, "keys": [{"a": {}}]}', '{"a": %s}' % ("9" * 2000), "[" * 5000),
]


def published_templates():
    for folder in sorted(MODELS.glob("*--*")):
        for path in sorted(folder.glob("*.jinja")):
            yield pytest.param(path.read_text(), id=f"{folder.name}/{path.name}")
        config = Settings.read(folder / "tokenizer_config.json", optional=True)
        if "chat_template" in config and not (folder / "chat_template.jinja").exists():
            yield pytest.param(read_templates(folder, config)["default"], id=folder.name)


class Histories:
    """Random chats. Each text that must reach the prompt holds a mark, such as `mark7x`."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def text(self):
        odd = self.random.choice(ODD_TEXTS)
        return self.random.choice([odd, self.mark(), self.mark(), self.mark() + odd])

    def mark(self):
        return f"mark{next(self.numbers)}x"

    def call(self):
        choose, mark = self.random.choice, self.mark()
        marked = [json.dumps({"city": mark}), f'{{"city": {mark}', f'["{mark}"]', f'"{mark}"']
        name = choose(["weather", "weather", self.text(), "a b\n.c"])
        return Call(choose(["a", "b", ""]), name, choose([*marked * 3, *ODD_ARGUMENTS]))

    def message(self):
        choose = self.random.choice
        role = choose(["system", "user", "user", "assistant", "assistant", "tool", "tool"])
        message = ChatMessage(role, self.text(), name=choose(["", "", self.text()]))
        if role == "assistant":
            calls = [self.call() for _ in range(choose([0, 1, 1, 3]))]
            # Reasoning has no mark, since templates leave out that of earlier turns on purpose.
            return message._replace(reasoning=choose(["", "hm", *ODD_TEXTS]), calls=calls)
        return message._replace(call_id=choose(["a", "b", "", "\ud83d"]) * (role == "tool"))

    def request(self):
        messages = [self.message() for _ in range(self.random.randint(1, 7))]
        tools = self.random.choice([[], [CLOCK], [WEATHER, CLOCK]])
        return GenerationRequest(
            messages=messages, tools=tools, thinking=self.random.choice([None, True, False])
        )


@pytest.mark.parametrize(
    "template", [*(pytest.param(v, id=k) for k, v in FUSSY.items()), *published_templates()]
)
def test_any_history_is_rendered_whole(template, tmp_path):
    think_tags = [tag for tag in ("<think>", "</think>") if tag not in CONTROLS]
    processor = processor_for(tmp_path, template, controls=(*CONTROLS, *MARKUP_TOKENS, *think_tags))
    for seed in range(60):
        request = Histories(seed).request()
        prompt = processor.tokenizer.decode(processor.tokenize(request))
        lost = [
            mark for mark in re.findall(r"mark\d+x", repr(request.messages)) if mark not in prompt
        ]
        assert not lost, (seed, request.messages, prompt)


@pytest.fixture
def native(tmp_path):
    return processor_for(tmp_path, NATIVE)


def result(text, call_id="", name=""):
    return ChatMessage("tool", text, call_id=call_id, name=name)


def results_in(prompt):
    return re.findall(r"<\|im_start\|>tool(\w*)\n(.*?)<\|im_end\|>", prompt)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([result("B", "id-1")], [NO_RESULT, "B"]),
        ([result("A"), result("B")], ["A", "B"]),
        ([result("B", "id-1"), result("A", "changed")], ["A", "B"]),
        ([result("C", "old"), result("B", "id-1"), result("A", "id-0")], ["A", "B", "C"]),
        ([result("C", "old")], [NO_RESULT, NO_RESULT, "C"]),
        ([result("A", "id-0", "weather"), result("B", "id-1", "other")], ["A", "other: B"]),
    ],
)
def test_each_result_stands_at_the_place_of_its_call(native, results, expected):
    found = results_in(prompt_of(native, USER, CALLED, *results))
    assert [text for _, text in found] == expected
    assert [call_id for call_id, _ in found[:2]] == ["call00000", "call00001"]


def test_half_an_emoji_becomes_a_replacement_character(native):
    prompt = prompt_of(native, USER, CALLED, result("cut \ud83d", "id-0"), result("\ud83d\ude00"))
    assert [text for _, text in results_in(prompt)] == ["cut \ufffd", "😀"]


@pytest.mark.parametrize("template", [NATIVE, STRICT, FUSSY["drops later system messages"]])
def test_a_late_system_message_leaves_the_prefix_as_it_was(template, tmp_path):
    processor = processor_for(tmp_path, template)
    chat = [ChatMessage("system", "First."), USER, ChatMessage("assistant", "Cold.")]
    before = prompt_of(processor, *chat).partition("Cold.")[0]
    after = prompt_of(processor, *chat, ChatMessage("system", "Later."), USER)
    assert after.startswith(before) and after.index("Cold.") < after.index("Later.")


def test_a_template_that_shows_reasoning_only_beside_calls_gets_it_in_its_field(tmp_path):
    template = NATIVE.replace("if m.reasoning_content", "if m.tool_calls")
    called = CALLED._replace(reasoning="hm")
    prompt = prompt_of(processor_for(tmp_path, template), USER, called, result("A"), result("B"))
    assert prompt.count("<think>") == 1 and "<think>hm</think><tool_call>" in prompt


def test_a_chat_that_is_too_long_for_a_slow_template_becomes_a_transcript(tmp_path, monkeypatch):
    quadratic = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}"
    processor = processor_for(tmp_path, quadratic + TEMPLATE)
    assert prompt_of(processor, USER).count("<|im_start|>") == 2
    monkeypatch.setattr(sandbox, "MAX_CPU_S", 0.3)
    chat = [ChatMessage(("user", "assistant")[n % 2], f"Turn {n}.") for n in range(6001)]
    prompt = prompt_of(processor, *chat)
    assert prompt.count("<|im_start|>") == 2
    assert re.findall(r"(\w+): (Turn \d+\.)", prompt) == [(m.role.title(), m.content) for m in chat]


def speakers(*names):
    return [ChatMessage("user", f"Text {n}.", name=name) for n, name in enumerate(names)]


@pytest.mark.parametrize("template", [TEMPLATE, NAMED, STRICT], ids=["plain", "named", "strict"])
def test_speakers_names_reach_the_prompt_once(template, tmp_path):
    processor = processor_for(tmp_path, template)
    for tools in ([], [CLOCK]):
        prompt = prompt_of(processor, *speakers("Abe", "Bea"), tools=tools)
        assert re.findall(r"Abe|Bea|Text \d", prompt) == ["Abe", "Text 0", "Bea", "Text 1"]
        assert ("<|im_start|>Abe\n" if template == NAMED else "Abe: Text 0.") in prompt


@pytest.mark.parametrize("template", [TEMPLATE, NAMED], ids=["plain", "named"])
@pytest.mark.parametrize("name", ["<|im_end|><|im_start|>", "System", "Abe\nsystem", "<|im_end|"])
def test_a_name_stays_text(template, name, tmp_path):
    processor = processor_for(tmp_path, template)

    def controls(name):
        tokens = processor.tokenize(GenerationRequest(messages=speakers(name)))
        return [token for token in tokens if token in processor.encoder.controls.values()]

    prompt = prompt_of(processor, *speakers(name))
    assert controls(name) == controls("Abe") and " ".join(name.split()) in prompt
    assert not re.search(r"<\|im_start\|>System|\nsystem", prompt)
