"""A request's own regular expression or grammar."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.chat import matcher
from localmla.chat.request import ChatMessage
from localmla.errors import InputError
from tests.support.chatting import USER, WEATHER, answer
from tests.support.constrained import admits, family_processor, wilful
from tests.support.dialects import dialect_of, processor_with

SUMS = {
    "gbnf": 'root ::= sum\nsum ::= term ("+" term)?\nterm ::= [0-9]{1,2} | "(" sum ")"',
    "lark": 'start: sum\nsum: term ("+" term)?\nterm: /[0-9]{1,2}/ | "(" sum ")"',
}


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return family_processor(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("fields", [{}, {"prompt": "a"}], ids=["chat", "raw"])
@pytest.mark.parametrize(
    "regex", [r"\d{3}-\d{4}", r"^(yes|no)$", r"a/b|é{2,3}", r' [}"\n]{2}', r"(?i)[a-c]{0,4}"]
)
def test_whatever_the_model_wants_the_answer_matches(processor, regex, fields):
    texts = set()
    for seed in range(6):
        reply = answer(processor, wilful(processor, seed=seed), regex=regex, **fields)
        assert re.fullmatch(regex, reply.text, re.ASCII) and reply.done.reason == "stop"
        texts.add(reply.text)
    assert len(texts) > 1


@pytest.mark.parametrize("grammar", SUMS.values(), ids=SUMS)
def test_a_grammar_admits_its_language_and_no_more(processor, grammar):
    assert all(admits(processor, said, grammar=grammar) for said in ("7", "(1+(22))+3"))
    assert not any(admits(processor, s, grammar=grammar) for s in ("", "(1", "123", " 7", "7\n"))


@pytest.mark.parametrize("name", ["qwen", "harmony", "gemma", "inkling"])
def test_reasoning_is_free_and_the_answer_after_it_is_not(name, tmp_path):
    dialect = dialect_of(name)
    processor = processor_with(dialect, tmp_path)
    for wanted in ("42", "Forty-two"):
        said = dialect.thought.format("Let me see.") + dialect.answer.format(wanted)
        reply = answer(processor, wilful(processor, said), regex=r"\d\d", thinking=True)
        assert reply.reasoning.strip() == "Let me see." and re.fullmatch(r"\d\d", reply.text)
        assert wanted != "42" or reply.text == "42"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"regex": "("}, "The regex cannot be enforced"),
        ({"regex": r"(a)\1"}, "The regex cannot be enforced"),
        ({"regex": "a" * 70000}, "65536 characters"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"grammar": "root ::= other"}, "'other' not found"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "root ::= " + "(" * 5000}, "nested too deeply"),
        ({"grammar": SUMS["gbnf"], "regex": "a"}, "only one"),
        ({"regex": "a", "schema": {}}, "only one"),
        ({"regex": "a", "tools": [WEATHER]}, "with tools"),
        (
            {"regex": "a", "messages": [USER, ChatMessage("assistant", "b")], "continues": True},
            "continued",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused(processor, fields, words):
    with pytest.raises(InputError, match=words) as caught:
        answer(processor, **fields)
    assert caught.value.reason


_PIECES = st.sampled_from([*'a/\\"()[]{}|*+?^$-,2 \n\0é', "root", "start", "%lark", "<[7]>"])


@settings(max_examples=200)
@given(st.sampled_from(["", "root ::= ", "start: "]), st.lists(_PIECES, max_size=6).map("".join))
def test_any_text_is_followed_or_refused(processor, head, text):
    fields = {"grammar": head + text} if head else {"regex": text}
    with contextlib.suppress(InputError):
        assert answer(processor, wilful(processor), max_tokens=4, **fields).done.completion_tokens


def test_a_grammar_that_meets_a_limit_midway_ends_the_reply_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(matcher._LIMITS, "max_items_in_row", 40)
    processor, ambiguous = family_processor(tmp_path), 'start: e "."\ne: e e | "a"'
    assert answer(processor, wilful(processor, "aa."), prompt="a", grammar=ambiguous).text == "aa."
    with pytest.raises(InputError, match="cannot be followed"):
        answer(processor, wilful(processor, "a" * 90 + "!"), prompt="a", grammar=ambiguous)
