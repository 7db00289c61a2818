"""The reply, and the chunks of its stream."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from localmla.server.apis.fields import Json
from localmla.server.apis.writer import Block, Choice, Chunk, Writer, new_id
from localmla.server.errors import ApiError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesWriter(Writer):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def began(self, choice: Choice) -> Iterable[Chunk]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(choice.accepted.prompt_tokens, 0, 0)
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": usage}}

    def opened(self, choice: Choice, block: Block) -> Iterable[Chunk]:
        yield _about_block(choice, "start", content_block=_content(block))

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        kind, name = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield _about_block(choice, "delta", delta={"type": kind, name: text})

    def closed(self, choice: Choice, block: Block, is_cut: bool) -> Iterable[Chunk]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": block.key}
            yield _about_block(choice, "delta", delta=signature)
        yield _about_block(choice, "stop")

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        yield {"type": "message_delta", "delta": _ending(choice), "usage": _final_usage(choice)}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterable[Chunk]:
        yield error.for_anthropic()

    def keep_alive(self) -> Chunk:
        return {"type": "ping"}

    def whole(self) -> Json:
        [choice] = self.choices
        content = list(map(_content, choice.blocks))
        return {**self._head, "content": content, **_ending(choice), "usage": _final_usage(choice)}


def _about_block(choice: Choice, what: str, **fields: Any) -> Chunk:
    return {"type": f"content_block_{what}", "index": len(choice.blocks) - 1, **fields}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        # Clients drop thinking that has no signature. Ours is never checked.
        signature = block.key if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    try:
        given = from_json(block.text, allow_partial=True)  # as the SDK reads a stream that is cut
    except ValueError:
        given = None
    call = {"name": block.name, "input": given if isinstance(given, dict) else {}}
    return {"type": "tool_use", "id": f"toolu_{block.key}", **call}


def _ending(choice: Choice) -> Json:
    stop = choice.done.stop if choice.done.reason == "stop" else None
    reason = "stop_sequence" if stop else _STOP_REASONS[choice.done.reason]
    marks = choice.loop_mark | choice.violation_mark
    return {"stop_reason": reason, "stop_sequence": stop, **marks}


def _final_usage(choice: Choice) -> Json:
    done = choice.done
    return _usage(done.prompt_tokens, done.cached_tokens, done.completion_tokens)


def _usage(prompt: int, cached: int, written: int) -> Json:
    """Here, unlike with OpenAI, the input does not count what was cached."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }
