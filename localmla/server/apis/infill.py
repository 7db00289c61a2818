"""llama.cpp's `/infill`."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from localmla.chat.request import GenerationRequest, Snippet
from localmla.server.apis.fields import Fields, Json, Many
from localmla.server.apis.generation import Stoppable
from localmla.server.apis.writer import Block, Choice, Chunk, Writer
from localmla.server.errors import ApiError

MAX_SNIPPETS = 1024


class Extra(Fields):
    filename: str = ""
    text: str


class InfillRequest(Stoppable):
    input_prefix: str
    input_suffix: str
    input_extra: Many[Extra] = Field([], max_length=MAX_SNIPPETS)
    prompt: str = ""  # the line so far, which ends the prefix
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: int = Field(-1, le=2**31)  # none, unless it is above 0
    samplers: Any = None  # llama.cpp's plug-ins always name its own `infill`, which is not applied
    response_fields: Many[str] = Field([], max_length=64)

    def to_requests(self) -> list[GenerationRequest]:
        request = GenerationRequest(
            prompt=self.input_prefix + self.prompt,
            suffix=self.input_suffix,
            snippets=[Snippet(each.filename, each.text) for each in self.input_extra],
            min_indent=self.n_indent,
            time_limit_s=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        return [self.sampled(request, stop=self.stops, max_tokens=self.token_limit())]


class InfillWriter(Writer):
    def __init__(self, model: str, request: InfillRequest) -> None:
        super().__init__(model)
        self._wanted_fields = request.response_fields

    def began(self, choice: Choice) -> Iterable[Chunk]:
        return ()

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        yield {"index": 0, "content": text, "stop": False}

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        yield self._ending("")

    def fail(self, error: ApiError) -> Iterable[Chunk]:
        return [error.for_openai()]

    def keep_alive(self) -> Chunk:
        return ": keep-alive"

    def whole(self) -> Json:
        """A wanted field such as `timings/prompt_n` comes under that very name."""
        reply = self._ending(self.choices[0].text("text"))
        flat = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {name: flat[name] for name in self._wanted_fields if name in flat} or reply

    def _ending(self, content: str) -> Json:
        done = (choice := self.choices[0]).done
        computed = done.prompt_tokens - done.cached_tokens
        timings = {
            "cache_n": done.cached_tokens,
            **_timings("prompt", computed, done.prefill_s),
            **_timings("predicted", done.completion_tokens, done.decode_s),
        }
        return {
            "index": 0,
            "content": content,
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if done.reason == "length" else "word" if done.stop else "eos",
            "stopping_word": done.stop or "",
            "truncated": False,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": done.cached_tokens,
            "tokens_predicted": done.completion_tokens,
            "timings": timings,
            **choice.loop_mark,
        }


def _timings(phase: str, tokens: int, elapsed_s: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * elapsed_s,
        f"{phase}_per_token_ms": 1000 * elapsed_s / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / elapsed_s if elapsed_s else 0.0,
    }
