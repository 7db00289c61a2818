"""The reply, and the lines of its stream."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from localmla.chat.schemas import parse_json
from localmla.chat.updates import Score
from localmla.server.apis.fields import Json
from localmla.server.apis.writer import Block, Choice, Chunk, Writer, as_json, logprob_entries
from localmla.server.errors import ApiError


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class OllamaWriter(Writer):
    stream_type = "application/x-ndjson"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._start_s = time.perf_counter()

    @abstractmethod
    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json: ...

    def frame(self, chunk: Chunk) -> bytes:
        return as_json(chunk) + b"\n"

    def began(self, choice: Choice) -> Iterable[Chunk]:
        return ()

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        if block.kind != "call":
            said = self.said(text) if block.kind == "text" else self.said(thinking=text)
            yield self._line(said, choice.fresh_scores())

    def closed(self, choice: Choice, block: Block, is_cut: bool) -> Iterable[Chunk]:
        if block.kind == "call" and (call := _call(block, is_cut)):
            yield self._line(self.said(calls=[call]), choice.fresh_scores())

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        yield self._line(self.said(), choice.fresh_scores(), **self._ending(choice))

    def whole(self) -> Json:
        [choice] = self.choices
        cut = choice.blocks[-1:] if choice.done.reason == "length" else []
        calls = (_call(block, block in cut) for block in choice.blocks if block.kind == "call")
        said = self.said(choice.text("text"), choice.text("reasoning"), list(filter(None, calls)))
        return self._line(said, choice.scores, **self._ending(choice))

    def without_reply(self, reason: str) -> Json:
        return self._line(self.said(), done=True, done_reason=reason)

    def fail(self, error: ApiError) -> Iterable[Chunk]:
        return [error.for_ollama()]

    def keep_alive(self) -> Chunk:
        return self._line(self.said())

    def _line(self, said: Json, scores: Sequence[Score] = (), **ending: Any) -> Json:
        head = {"model": self.model, "created_at": timestamp(time.time())}
        logprobs = {"logprobs": logprob_entries(scores)} if scores else {}
        return {**head, **said, **logprobs, "done": False, **ending}

    def _ending(self, choice: Choice) -> Json:
        done = choice.done
        return {
            "done": True,
            "done_reason": "length" if done.reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._start_s),
            "load_duration": nanoseconds(self.load_s),
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_duration": nanoseconds(done.prefill_s),
            "eval_count": done.completion_tokens,
            "eval_duration": nanoseconds(done.decode_s),
            **choice.loop_mark,
            **choice.violation_mark,
        }


class ChatWriter(OllamaWriter):
    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        extras = {"thinking": thinking, "tool_calls": calls}
        given = {name: value for name, value in extras.items() if value}
        return {"message": {"role": "assistant", "content": text, **given}}


class GenerateWriter(OllamaWriter):
    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text, **({"thinking": thinking} if thinking else {})}


def _call(block: Block, is_cut: bool) -> Json | None:
    """Arguments are an object here, so a call that the limit has cut short is left out."""
    arguments = None
    with contextlib.suppress(ValueError):
        arguments = parse_json(block.text)
    if not isinstance(arguments, dict):
        if is_cut:
            return None
        arguments = {}  # `schema_violations` tells of it
    function = {"index": block.number, "name": block.name, "arguments": arguments}
    return {"id": f"call_{block.key}", "function": function}
