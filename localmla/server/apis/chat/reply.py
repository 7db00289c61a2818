"""The reply, and the chunks of its stream."""

from collections.abc import Iterable
from typing import Any

from localmla.chat.updates import Score
from localmla.server.apis.chat.request import ChatRequest
from localmla.server.apis.fields import Json
from localmla.server.apis.tools import custom_input
from localmla.server.apis.writer import Block, Choice, ChoicesWriter, Chunk, logprob_entries


class ChatWriter(ChoicesWriter):
    id_prefix, chunk_object = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, model: str, request: ChatRequest) -> None:
        super().__init__(model, 1, request.n, request.stream_options.include_usage)
        self._has_logprobs = request.logprobs
        self._custom_names = {each.custom.name for each in request.tools if each.custom}

    def began(self, choice: Choice) -> Iterable[Chunk]:
        yield self.chunk(choice, delta={"role": "assistant", "content": ""})

    def opened(self, choice: Choice, block: Block) -> Iterable[Chunk]:
        if block.kind == "call" and block.name not in self._custom_names:
            yield self._call_chunk(choice, block, self._call(block))

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        if block.kind != "call":
            name = "content" if block.kind == "text" else "reasoning_content"
            yield self._delta(choice, {name: text})
        elif block.name not in self._custom_names:
            yield self._call_chunk(choice, block, {"function": {"arguments": text}})

    def closed(self, choice: Choice, block: Block, is_cut: bool) -> Iterable[Chunk]:
        if block.kind == "call" and block.name in self._custom_names:
            yield self._call_chunk(choice, block, self._call(block))

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        yield self._delta(choice, {}, **choice.ending)

    def whole(self) -> Json:
        choices = list(map(self._whole_choice, self.choices))
        return {**self.envelope("chat.completion", choices), "usage": self.usage()}

    def _whole_choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text("text"), "refusal": None}
        if reasoning := choice.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(block) for block in choice.blocks if block.kind == "call"]:
            message.update(tool_calls=calls, content=message["content"] or None)
        logprobs = _logprobs(choice.scores) if self._has_logprobs else None
        return {"index": choice.index, "message": message, "logprobs": logprobs, **choice.ending}

    def _call(self, block: Block) -> Json:
        if block.name in self._custom_names:
            kind, given = "custom", {"input": custom_input(block.text)}
        else:
            kind, given = "function", {"arguments": block.text}
        return {"id": f"call_{block.key}", "type": kind, kind: {"name": block.name, **given}}

    def _call_chunk(self, choice: Choice, block: Block, call: Json) -> Chunk:
        return self._delta(choice, {"tool_calls": [{"index": block.number, **call}]})

    def _delta(self, choice: Choice, delta: Json, **fields: Any) -> Chunk:
        scores = choice.fresh_scores()
        return self.chunk(
            choice, delta=delta, logprobs=_logprobs(scores) if scores else None, **fields
        )


def _logprobs(scores: Iterable[Score]) -> Json:
    return {"content": logprob_entries(scores), "refusal": None}
