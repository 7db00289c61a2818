"""A budget for reasoning makes the model close its thought, and changes nothing else."""

import copy
import itertools
import json

import pytest

from localmla.chat.request import GenerationRequest
from tests.chat.test_prompt import NATIVE
from tests.support.chatting import USER, answer, processor_for, stand_in_engine
from tests.support.tiny import CONTROLS

UNTAGGED = [token for token in CONTROLS if "think" not in token]


@pytest.fixture(params=[CONTROLS, UNTAGGED], ids=["a tag is a token", "tags are spelled"])
def processor(request, tmp_path):
    return processor_for(tmp_path, NATIVE, controls=request.param)


def brooding(processor, opening="", thought="a", then="1"):
    """A model that thinks until its thought is closed for it. It yields where it is forced to."""
    encode, written = processor.tokenizer.encode, []
    thinking = itertools.chain(encode(opening), itertools.cycle(encode(thought)))
    answering = iter(encode(then + "<|im_end|>"))

    def choose(allowed):
        wish = next(answering if "</think>" in processor.tokenizer.decode(written) else thinking)
        written.append(wish if wish in allowed else allowed[0])
        return written[-1]

    return stand_in_engine(choose)


@pytest.mark.parametrize("budget", [0, 1, 20])
@pytest.mark.parametrize("opening", ["", "<think>"], ids=["prompt opens", "model opens"])
def test_the_answer_begins_when_the_budget_is_spent(processor, budget, opening):
    engine = brooding(processor, opening)
    reply = answer(processor, engine, thinking=None if opening else True, reasoning_budget=budget)
    assert (reply.reasoning, reply.text, reply.done.reason) == ("a" * budget, "1", "stop")


def test_a_schema_holds_after_a_thought_that_was_cut(processor):
    engine, schema = brooding(processor, then="77"), {"const": 42}
    reply = answer(
        processor, engine, thinking=True, reasoning_budget=5, schema=schema, max_tokens=16
    )
    assert reply.reasoning == "aaaaa" and json.loads(reply.text) == 42


def test_no_character_is_cut_in_two(processor):
    reply = answer(processor, brooding(processor, thought="語"), thinking=True, reasoning_budget=4)
    assert reply[:2] == ("語語", "1")


@pytest.mark.parametrize(
    ("opening", "reasoning"), [("<think>ab</think>", "ab"), ("x", "")], ids=["short", "none"]
)
def test_an_answer_is_not_held_to_the_budget(processor, opening, reasoning):
    engine = brooding(processor, opening, "x", "x" * 99)
    reply = answer(processor, engine, reasoning_budget=12, max_tokens=50)
    assert (reply.reasoning, set(reply.text)) == (reasoning, {"x"})


def test_draft_tokens_spend_only_their_copy_of_the_budget(processor):
    budget = processor.prepare(
        GenerationRequest(messages=[USER], thinking=True, reasoning_budget=1)
    ).engine_request.grammar
    draft = copy.copy(budget)
    draft.accept(*processor.tokenizer.encode("a"))
    assert draft.allowed() is not None and budget.allowed() is None
