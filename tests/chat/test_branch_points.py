"""An engine that takes snapshots is told where the next requests will part from this one."""

from types import SimpleNamespace

import pytest

from localmla.chat.request import ChatMessage, GenerationRequest
from tests.chat.test_prompt import CALLED, NATIVE, SYSTEM
from tests.support.chatting import CLOCK, CONTEXT, USER, processor_for, results_for

# Like Qwen3's, it keeps reasoning only after the user's last message.
FORGETFUL = NATIVE.replace(
    "{% if m.reasoning_content %}",
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}",
)


@pytest.fixture
def processor(tmp_path):
    return processor_for(tmp_path, FORGETFUL)


def request_for(processor, takes_snapshots=True, **fields):
    engine = SimpleNamespace(plan=SimpleNamespace(context=CONTEXT), takes_snapshots=takes_snapshots)
    return processor.prepare_for(engine, GenerationRequest(**fields)).engine_request


def test_the_points_are_what_real_later_requests_share(processor):
    thought = CALLED._replace(reasoning="hm")
    chat, fields = (
        [SYSTEM, USER, thought, *results_for(CALLED)],
        {"tools": [CLOCK], "thinking": True},
    )
    request = request_for(processor, messages=chat, **fields)

    def shared(*messages):
        other = processor.tokenize(GenerationRequest(messages=messages, **fields))
        return next(n for n, token in enumerate(request.prompt) if token != other[n])

    assert request.branch_points == [
        shared(SYSTEM, ChatMessage("user", "Another chat.")),
        shared(*chat, ChatMessage("assistant", "Cold.", "so"), USER),
        shared(*chat, CALLED._replace(content="Again."), *results_for(CALLED)),
    ]
    assert processor.tokenizer.decode(request.prompt[request.branch_points[1] :]).startswith(
        "<think>hm"
    )


def test_other_engines_and_raw_prompts_get_none(processor):
    assert not request_for(processor, False, messages=[SYSTEM, USER]).branch_points
    assert not request_for(processor, prompt="Hello").branch_points
