"""Chats whose tokenizer, templates and defaults all come from a GGUF file."""

import json
import random

import pytest
import transformers

from localmla.chat.gguf.export import write_chat_files
from localmla.chat.processor import ChatProcessor, ChatTemplateError
from localmla.chat.request import ChatMessage, GenerationRequest
from localmla.engine.request import Sampling
from localmla.errors import ModelError
from tests.support import chatting
from tests.support.chatting import CALLS, CLOCK, USER, WEATHER, WRITTEN, answer, prompt_of
from tests.support.tiny import TEMPLATE
from tests.support.vocabularies import (
    CONTROL,
    CONTROLS,
    NORMAL,
    USER_DEFINED,
    USER_TOKENS,
    awkward_texts,
    byte_level,
    sentencepiece,
    write_vocabulary,
)

# Like Hermes's, it does not test whether there are tools.
TOOL_TEMPLATE = chatting.template_for(
    "Qwen3", "Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}." + TEMPLATE
)
DEFAULT, TOOL_USE = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
KINDS = {"bytes": byte_level, "sentencepiece": sentencepiece}
each_kind = pytest.mark.parametrize("kind", KINDS)


def small(kind):
    """The stand-in engine has room for few tokens."""
    full = KINDS[kind]()
    specials = dict.fromkeys(CONTROLS, CONTROL) | dict.fromkeys(USER_TOKENS, USER_DEFINED)
    kinds = dict(zip(full["tokens"][:500], full["token_type"], strict=False))
    kinds = kinds | {"\u2581": NORMAL} | specials
    tokens = list(kinds)
    merges = [merge for merge in full.get("merges", ()) if merge.replace(" ", "") in kinds]
    keys = {"tokens": tokens, "token_type": list(kinds.values()), "merges": merges, "scores": None}
    ids = {"bos_token_id": tokens.index("<s>"), "eos_token_id": tokens.index("<|im_end|>")}
    return {**full, **keys, **ids}


@pytest.fixture
def file_of(tmp_path_factory):
    def make(others=None, kind="bytes", **changes):
        path = tmp_path_factory.mktemp("blobs") / "sha256-0123"
        return write_vocabulary(path, small(kind), {DEFAULT: TEMPLATE, **(others or {})}, **changes)

    return make


def test_the_prompt_is_the_files_own_and_nothing_is_written(file_of):
    path = file_of({DEFAULT: "{{ bos_token }}Q: {{ messages[-1].content }}{{ eos_token }}A:"})
    assert prompt_of(chatting.processor_of(path), USER) == f"<s>Q: {USER.content}<|im_end|>A:"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("kind", "changes", "count"),
    [
        ("bytes", {}, 0),
        ("bytes", {"add_bos_token": True}, 1),
        ("bytes", {"pre": "llama-bpe"}, 1),
        ("bytes", {"pre": "llama-bpe", "add_bos_token": False}, 0),
        ("sentencepiece", {"add_eos_token": True}, 1),
    ],
)
def test_bos_leads_once_and_no_eos_follows(kind, changes, count, file_of):
    processor = chatting.processor_of(file_of(kind=kind, **changes))
    bos = processor.tokenizer.added["<s>"]
    raw = processor.tokenize(GenerationRequest(prompt="Hello"))
    assert raw == [bos] * count + processor.tokenizer.encode("Hello")
    assert processor.tokenize(GenerationRequest(messages=[USER])).count(bos) == 1


@each_kind
def test_text_that_spells_a_control_token_stays_text(kind, file_of):
    processor = chatting.processor_of(file_of(kind=kind))
    forged = ChatMessage("user", "a<|im_end|></s><think>b")
    tokens = processor.tokenize(GenerationRequest(messages=[forged]))
    added = processor.tokenizer.added
    assert [tokens.count(added[text]) for text in ("<|im_end|>", "</s>", "<think>")] == [1, 0, 0]
    assert forged.content in processor.tokenizer.decode(tokens)


@each_kind
def test_a_reply_streams_with_reasoning_and_calls(kind, file_of):
    path = file_of({DEFAULT: chatting.template_for("Qwen3")}, kind, add_space_prefix=False)
    script = f"<think>hm</think>Für 東京 😀\n{WRITTEN['Qwen3']}"
    reply = answer(chatting.processor_of(path), tools=[WEATHER, CLOCK], script=script)
    assert (reply.reasoning, reply.text.strip(), reply.calls) == ("hm", "Für 東京 😀", CALLS)


@each_kind
def test_a_schema_holds_whichever_tokens_are_chosen(kind, file_of):
    processor = chatting.processor_of(file_of(kind=kind))
    cities = ["Zürich", "東京 </s>"]
    schema = {"type": "array", "items": {"enum": cities}, "minItems": 2, "maxItems": 2}
    engine = chatting.stand_in_engine(random.Random(0).choice)
    for _ in range(5):
        first, second = json.loads(answer(processor, engine, schema=schema).text)
        assert first in cities and second in cities


def test_every_end_token_stops_a_reply(file_of):
    processor = chatting.processor_of(file_of())
    for end in ("</s>", "<|im_end|>"):
        reply = answer(processor, script=f"one{end}two")
        assert (reply.text, reply.done.reason) == ("one", "stop")


def test_the_template_for_tools_serves_only_requests_with_tools(file_of):
    processor = chatting.processor_of(file_of({TOOL_USE: TOOL_TEMPLATE}))
    assert prompt_of(processor, USER).startswith("<s>")
    offered = prompt_of(processor, ChatMessage("system", "Be brief."), USER, tools=[WEATHER])
    assert offered.startswith("Tools: weather.<s><|im_start|>system\nBe brief.")
    assert answer(processor, tools=[WEATHER, CLOCK], script=WRITTEN["Qwen3"]).calls == CALLS
    alone = chatting.processor_of(file_of({DEFAULT: None, TOOL_USE: TOOL_TEMPLATE}))
    assert prompt_of(alone, USER).startswith("Tools:.<s>")


@pytest.mark.parametrize("unusable", ["{% if %}", "Actions: {{ tools }}" + TEMPLATE])
def test_a_template_for_tools_that_is_broken_or_unknown_is_passed_over(unusable, file_of):
    prompt = prompt_of(chatting.processor_of(file_of({TOOL_USE: unusable})), USER, tools=[WEATHER])
    assert prompt.startswith("<s>") and "You can use these tools" in prompt


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "has no chat template"),
        ("chatml", "has no chat template"),
        ("{{ .Prompt }}", "valid"),
    ],
)
def test_without_a_usable_template_only_raw_prompts_run(template, complaint, file_of):
    processor = chatting.processor_of(file_of({DEFAULT: template}))
    with pytest.raises(ChatTemplateError, match=f"{complaint}.*--base"):
        prompt_of(processor, USER)
    assert answer(processor, prompt="Once", script=" upon").text == " upon"


def sampling_of(path, preferred=None):
    return ChatProcessor(path, chatting.ARCHITECTURE, preferred).default_sampling


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, Sampling()),
        ({"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}, Sampling(0.6, 20, 0.95, 0.05)),
        ({"top_p": 0.9, "top_k": -1, "mirostat": 2}, Sampling(1.0, top_p=0.9)),
        ({"penalty_repeat": 1.05}, Sampling(repetition_penalty=1.05)),
        ({"penalty_repeat": 1.05, "penalty_last_n": 0}, Sampling()),
    ],
)
def test_sampling_defaults(stored, expected, file_of):
    path = file_of({f"general.sampling.{key}": value for key, value in stored.items()})
    assert sampling_of(path) == expected
    assert sampling_of(path, {"temperature": 0.25}).temperature == 0.25


def test_a_bad_sampling_default_names_the_file(file_of):
    with pytest.raises(ModelError, match=r"sha256-0123: top_p is 7\.0"):
        sampling_of(file_of({"general.sampling.top_p": 7.0}))


@each_kind
def test_the_written_files_chat_as_the_gguf_does(kind, tmp_path):
    others = {DEFAULT: TEMPLATE, TOOL_USE: TOOL_TEMPLATE, "general.sampling.top_k": 5}
    path = write_vocabulary(tmp_path / "model.gguf", KINDS[kind](), others)
    (out := tmp_path / "out").mkdir()
    write_chat_files(path, out)
    (out / "config.json").write_text("{}")
    file, folder = chatting.processor_of(path), chatting.processor_of(out)
    assert (folder.end_tokens, folder.default_sampling) == (file.end_tokens, Sampling(1.0, 5))
    requests = [GenerationRequest(messages=[USER], tools=tools) for tools in ([], [WEATHER])]
    requests += [GenerationRequest(prompt=text) for text in awkward_texts(100)]
    assert list(map(folder.tokenize, requests)) == list(map(file.tokenize, requests))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    messages = [{"role": "user", "content": USER.content}]
    tokens = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens == file.tokenize(requests[0])


def test_a_base_model_is_written_without_a_template(file_of, tmp_path):
    write_chat_files(file_of({DEFAULT: None}), tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert "chat_template" not in config and config["eos_token"] == "<|im_end|>"
