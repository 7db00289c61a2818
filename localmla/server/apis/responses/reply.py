"""The reply, and the events of its stream."""

import base64
import itertools
import time
from collections.abc import Iterable
from typing import Any

from localmla.server.apis.fields import Json
from localmla.server.apis.responses.codex import INTERRUPTION, InterruptedTurns, turn_id
from localmla.server.apis.responses.items import SEAL
from localmla.server.apis.responses.memory import ResponseMemory
from localmla.server.apis.responses.request import ResponsesRequest
from localmla.server.apis.responses.toolset import CustomTool, Named
from localmla.server.apis.tools import custom_input
from localmla.server.apis.writer import Block, Choice, Chunk, Writer, logprob_entries, new_id
from localmla.server.errors import TOO_LONG, ApiError


class ResponsesWriter(Writer):
    def __init__(
        self,
        model: str,
        request: ResponsesRequest,
        interrupted: InterruptedTurns,
        memory: ResponseMemory,
    ) -> None:
        super().__init__(model)
        self._interrupted, self._codex_turn = interrupted, turn_id(request.client_metadata)
        self._id, self._numbers = new_id("resp_"), itertools.count()
        self._tools = request.offered
        self._seals = "reasoning.encrypted_content" in request.include
        self._settings = request.settings
        self._memory, self._input, self._is_stored = memory, request.items, request.store
        self._output: list[Json] = []
        self._logprobs: list[Json] = []  # of the open block

    def began(self, choice: Choice) -> Iterable[Chunk]:
        self._interrupted.resume(self._codex_turn)
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def opened(self, choice: Choice, block: Block) -> Iterable[Chunk]:
        self._logprobs = []
        item = self._item(block, "in_progress")
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        self._logprobs += (logprobs := logprob_entries(choice.fresh_scores()))
        if block.kind == "text":
            yield self._about(block, "output_text.delta", delta=text, logprobs=logprobs)
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", delta=text)
        elif not self._is_custom(block):
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def closed(self, choice: Choice, block: Block, is_cut: bool) -> Iterable[Chunk]:
        item = self._item(block, "incomplete" if is_cut else "completed")
        if block.kind == "text":
            yield self._about(block, "output_text.done", text=block.text, logprobs=self._logprobs)
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.done", text=block.text)
        elif self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            called = {"name": item["name"], "arguments": block.text}
            yield self._about(block, "function_call_arguments.done", **called)
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=self._part(block))
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        if self._is_stored:
            self._is_stored = self._memory.keep(self._id, [*self._input, *self._output])
        response = self.whole()
        yield self._event(response["status"], response=response)

    def refusal_as_stream(self, error: ApiError) -> list[Chunk]:
        """A prompt that is too long fails in the stream, since older Codexes know no other way.

        The `error` event before `response.failed` is what makes other clients raise.
        """
        if error.code != TOO_LONG:
            return []
        created = self._event("created", response=self._response("in_progress"))
        if self._interrupted.interrupt(self._codex_turn):
            response = self._response("incomplete", **INTERRUPTION)
            return [created, self._event("incomplete", response=response)]
        fields = {"code": error.code, "message": error.detail, "param": error.param}
        head = {"type": "error", "sequence_number": next(self._numbers)}
        return [created, {**head, **fields, **error.for_openai()}, *self.fail(error)]

    def fail(self, error: ApiError) -> Iterable[Chunk]:
        usual = "server_error" if error.status_code >= 500 else "invalid_prompt"
        code = TOO_LONG if error.code == TOO_LONG else usual
        failed = self._response("failed", error={"code": code, "message": error.detail})
        yield self._event("failed", response=failed)

    def keep_alive(self) -> Chunk:
        """Codex does not count a comment as a sign of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def whole(self) -> Json:
        done = self.choices[0].done
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": done.prompt_tokens + done.completion_tokens,
        }
        if done.reason == "length":
            details = {"reason": "max_output_tokens", **self.choices[0].loop_mark}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        mark = self.choices[0].violation_mark
        return self._response("completed", usage=usage, completed_at=int(time.time()), **mark)

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self.created}
        unset = {"error": None, "incomplete_details": None, "usage": None}
        state = {"model": self.model, "status": status, "output": list(self._output)}
        return {**head, **state, **self._settings, **unset, "store": self._is_stored, **fields}

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        content = [self._part(block)] if block.pieces else []
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            if self._seals:
                item["encrypted_content"] = SEAL + base64.b64encode(block.text.encode()).decode()
            return {**item, "type": "reasoning", "summary": [], "content": content}
        tool = self._tools.get(block.name) or Named(name=block.name)
        item.update(call_id=f"call_{block.key}", name=tool.name)
        if tool.namespace:
            item["namespace"] = tool.namespace
        if self._is_custom(block):
            return {**item, "type": "custom_tool_call", "input": custom_input(block.text)}
        return {**item, "type": "function_call", "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        call = "ctc" if self._is_custom(block) else "fc"
        return {"text": "msg", "reasoning": "rs", "call": call}[block.kind] + f"_{block.key}"

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        extras = {"annotations": [], "logprobs": list(self._logprobs)}
        return {"type": "output_text", "text": block.text, **extras}

    def _is_custom(self, block: Block) -> bool:
        return isinstance(self._tools.get(block.name), CustomTool)

    def _about(self, block: Block, kind: str, **fields: Any) -> Chunk:
        if block.kind != "call":
            fields["content_index"] = 0
        place = {"item_id": self._item_id(block), "output_index": len(self._output)}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Chunk:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
