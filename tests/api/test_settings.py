"""Tools, JSON, logprobs and raw text, from Python."""

import dataclasses
import json
import re
from typing import Literal

import pydantic
import pytest

import localmla
from tests.support.scripted import ScriptMatcher

HELLO = [{"role": "user", "content": "Hello"}]
SIDE = {
    "type": "object",
    "properties": {"side": {"enum": ["left", "right"]}},
    "required": ["side"],
    "additionalProperties": False,
}
TURN, WAIT = (
    {"type": "function", "function": {"name": name, "description": "Robots!", "parameters": SIDE}}
    for name in ("turn", "wait")
)


class Move(pydantic.BaseModel, extra="forbid"):
    side: Literal["left", "right"]


def scripted(model, monkeypatch, text):
    """The model's next replies are this text."""
    processor, prepare = model._processor, model._processor.prepare

    def with_script(*arguments):
        generation = prepare(*arguments)
        tokens = [*processor.encoder.encode_continuation(text), min(processor.end_tokens)]
        generation.engine_request = dataclasses.replace(
            generation.engine_request, grammar=ScriptMatcher(tokens)
        )
        return generation

    monkeypatch.setattr(processor, "prepare", with_script)


def test_calls_come_as_events_and_go_back_as_a_message(model, monkeypatch):
    call = '<tool_call>\n{"name": "%s", "arguments": {"side": "left"}}\n</tool_call>'
    scripted(model, monkeypatch, f"<think>Hm</think>Now.\n{call % 'turn'}\n{call % 'wait'}")
    stream = model.chat(HELLO, tools=[TURN, WAIT])
    events, reply = list(stream), stream.reply()
    assert [each for each in events if isinstance(each, localmla.ToolCall)] == reply.tool_calls
    assert [(each.name, json.loads(each.arguments)) for each in reply.tool_calls] == [
        ("turn", {"side": "left"}),
        ("wait", {"side": "left"}),
    ]
    assert (reply.text, reply.reasoning) == ("Now.", "Hm")
    assert "".join(each.text for each in events) == reply.text
    assert events[-1].finish_reason == reply.finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": c.id, "content": c.name} for c in reply.tool_calls]
    history = [*HELLO, reply.message, *reversed(results)]
    prompt = model.detokenize(model.tokenize(history, tools=[TURN, WAIT]))
    assert "Robots!" in prompt and f"<think>Hm</think>Now.\n{call % 'turn'}" in prompt
    assert prompt.index("\nturn<|im_end|>") < prompt.index("\nwait<|im_end|>")
    one = model.chat(HELLO, tools=[TURN, WAIT], parallel_tool_calls=False).reply()
    assert [each.name for each in one.tool_calls] == ["turn"]


@pytest.mark.parametrize("name", ["turn", "wait"])
def test_a_forced_call_follows_its_schema(model, name):
    choice = {"type": "function", "function": {"name": name}}
    [call] = model.chat(HELLO, tools=[TURN, WAIT], tool_choice=choice).reply().tool_calls
    assert call.name == name and Move.model_validate_json(call.arguments)
    assert model.tokenize(HELLO, tools=[TURN], tool_choice="none") == model.tokenize(HELLO)


def test_an_answer_is_parsed_as_its_format_says_unless_it_is_cut(model):
    reply = model.chat(HELLO, response_format=Move).reply()
    assert reply.parsed == Move.model_validate_json(reply.text)
    shape = {"type": "json_schema", "json_schema": {"name": "move", "schema": SIDE}}
    assert Move(**model.chat(HELLO, response_format=shape).reply().parsed)
    assert Move(**model.complete("A move:", response_format=shape).reply().parsed)
    cut = model.chat(HELLO, response_format={"type": "json_object"}, max_tokens=1).reply()
    assert (cut.finish_reason, cut.parsed) == ("length", None)


def test_a_validator_that_refuses_the_answer_names_the_field(model):
    class Picky(Move):
        @pydantic.field_validator("side")
        @classmethod
        def neither(cls, side):
            raise ValueError("go straight on")

    with pytest.raises(localmla.InputError, match=r"Picky\.side: .*go straight on"):
        model.chat(HELLO, response_format=Picky).reply()
    [reply] = model.chat_many([HELLO], response_format=Picky)
    assert "go straight on" in str(reply.error) and Move.model_validate_json(reply.text)


def test_logprobs_and_raw_text_agree_with_the_logits(model):
    prompt = model.tokenize("Once upon")
    assert model.detokenize(prompt) == "<s>Once upon"
    stream = model.complete("Once upon", max_tokens=4, logprobs=3, score_prompt=True)
    tokens = [each for each in stream if isinstance(each, localmla.Token)]
    reply, ids = stream.reply(), [*prompt, *(each.token_id for each in tokens)]
    wanted = model.logits(ids).log_softmax(-1)[:-1]
    scores = reply.prompt_logprobs + reply.logprobs
    assert [each.token_id for each in scores] == ids[1:]
    assert [each.logprob for each in scores] == pytest.approx(
        [row[token].item() for row, token in zip(wanted, ids[1:], strict=True)], abs=0.02
    )
    assert [each.logprobs.logprob for each in tokens] == [each.logprob for each in reply.logprobs]
    assert [each.token_id for each in reply.logprobs[0].top] == (
        wanted[len(prompt) - 1].topk(3).indices.tolist()
    )
    assert model.complete(prompt, max_tokens=4).reply().text == reply.text
    only_read = model.complete("Once upon", max_tokens=0, score_prompt=True).reply()
    assert (only_read.text, "".join(s.text for s in only_read.prompt_logprobs)) == ("", "Once upon")
    for settings, count in ({"logprobs": True}, 0), ({"logprobs": True, "top_logprobs": 2}, 2):
        assert len(model.chat(HELLO, max_tokens=1, **settings).reply().logprobs[0].top) == count
    assert not model.chat(HELLO, max_tokens=1, logprobs=False).reply().logprobs


def test_variables_a_begun_answer_and_a_bias_reach_the_model(model):
    begun = [*HELLO, {"role": "assistant", "content": "Good d"}]
    settings = {"chat_template_kwargs": {"note": "NOTE"}, "continue_final_message": True}
    prompt = model.detokenize(model.tokenize(begun, **settings))
    assert prompt.startswith("<s>NOTE") and prompt.endswith("assistant\nGood d")
    bias = {str(model.tokenize("a")[-1]): 100}
    reply = model.chat(begun, max_tokens=3, logit_bias=bias, **settings).reply()
    assert (reply.text, reply.prompt_tokens) == ("aaa", len(model.tokenize(begun, **settings)))


def test_a_stream_that_was_closed_has_no_reply(model):
    stream = model.chat(HELLO, max_tokens=50)
    next(stream)
    stream.close()
    with pytest.raises(localmla.LocalmlaError, match="stopped"):
        stream.reply()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"tools": TURN}, "tools is no list"),
        ({"tools": [len]}, "Tool 1 is no function"),
        ({"tools": [{"name": "a", "input_schema": SIDE}]}, "key 'input_schema'"),
        ({"tools": [{"name": "a", "parameters": "x"}]}, "parameters of the wrong type"),
        ({"tools": [TURN], "tool_choice": "turn"}, "tool_choice is 'turn'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"response_format": SIDE}, "Give a Pydantic model"),
        ({"response_format": {"type": "json_schema", "json_schema": SIDE}}, "SCHEMA"),
        ({"response_format": dict}, "Give a Pydantic model"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logprobs": "yes"}, "whole number"),
        ({"logit_bias": [1]}, "token ids and numbers"),
        ({"logit_bias": {1: 10**400}}, "token ids and numbers"),
        ({"chat_template_kwargs": "x"}, "names and values"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_at_once(model, settings, advice):
    for ask in model.chat, lambda messages, **rest: model.chat_many([messages], **rest):
        with pytest.raises(localmla.InputError, match=advice):
            ask(HELLO, **settings)


def test_a_regex_or_a_grammar_holds_the_answer(model):
    assert re.fullmatch(r"\d{3}-[ab]", model.chat(HELLO, regex=r"\d{3}-[ab]").reply().text)
    assert model.complete("Is it?", grammar='root ::= "yes" | "no"').reply().text in ("yes", "no")


def test_a_suffix_and_files_make_a_gap_to_fill(tiny_chat):
    text = (tiny_chat / "tokenizer.json").read_text()
    for spare, part in ("<think>", "prefix"), ("</think>", "suffix"), ("<|im_start|>", "middle"):
        text = text.replace(spare, f"<fim_{part}>")
    (tiny_chat / "tokenizer.json").write_text(text)
    with localmla.load(tiny_chat, device="cpu", threads=1, context=128) as model:
        filled = model.complete("a = ", suffix="\n", files={"b.py": "b = 1"}, max_tokens=4).reply()
        prompt = "b.py\nb = 1\n\n<fim_prefix>a = <fim_suffix>\n<fim_middle>"
        spelt_out = model.complete(prompt, max_tokens=4).reply()
        assert (filled.prompt_tokens, filled.text) == (spelt_out.prompt_tokens, spelt_out.text)
        with pytest.raises(localmla.InputError, match="Give a suffix too"):
            model.complete("a = ", files={"b.py": "b = 1"})
