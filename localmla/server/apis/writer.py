"""Gathers events into blocks. Each API words them as chunks of a stream, and as a whole reply."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json
from starlette.responses import Response

from localmla.chat.updates import (
    Accepted,
    Arguments,
    CallStart,
    Done,
    Reasoning,
    Score,
    Scores,
    Text,
    Update,
)
from localmla.server.apis.fields import Json
from localmla.server.errors import ApiError

Chunk = Json | str  # an event's data, or a line that is sent as it is
Kind = Literal["text", "reasoning", "call"]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_json(document: object) -> bytes:
    """In ASCII, since some clients would take U+2028 for the end of a line."""
    return to_json(document, ensure_ascii=True, inf_nan_mode="null")


def json_response(document: object) -> Response:
    return Response(as_json(document), media_type="application/json")


@dataclass
class Block:
    kind: Kind
    name: str = ""  # of the tool that is called
    number: int = 0  # among the calls
    key: str = field(default_factory=lambda: new_id(""))  # for its ids
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Choice:
    index: int
    blocks: list[Block] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    accepted: Accepted = field(init=False)
    done: Done = field(init=False)
    _scores_sent: int = 0

    def fresh_scores(self) -> list[Score]:
        """Those since the last call, which go with the next piece of text."""
        first, self._scores_sent = self._scores_sent, len(self.scores)
        return self.scores[first:]

    @property
    def loop_mark(self) -> Json:
        """No API has a finish reason for a loop, so this goes beside the one for a limit."""
        return {"looped": True} if self.done.looped else {}

    @property
    def violation_mark(self) -> Json:
        violations = self.done.schema_violations
        return {"schema_violations": list(violations)} if violations else {}

    @property
    def ending(self) -> Json:
        """As chat and plain completions give it."""
        return {"finish_reason": self.done.reason, **self.loop_mark, **self.violation_mark}

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)


class Writer(ABC):
    """`feed` calls the hooks, for which the block in question is the choice's last."""

    stream_type = "text/event-stream; charset=utf-8"
    load_s = 0.0  # that the request has waited for its model

    def __init__(self, model: str, choices: int = 1) -> None:
        self.model, self.created = model, int(time.time())
        self.choices = [Choice(index) for index in range(choices)]

    def feed(self, index: int, update: Update) -> Iterator[Chunk]:
        choice = self.choices[index]
        match update:
            case Accepted():
                choice.accepted = update
                yield from self.began(choice)
            case Scores(tokens):
                choice.scores += tokens
            case CallStart(number, name):
                yield from self._open(choice, Block("call", name, number))
            case Text(text) | Reasoning(text) | Arguments(_, text) if text:
                kind = _KINDS[type(update)]
                if not choice.blocks or choice.blocks[-1].kind != kind:
                    yield from self._open(choice, Block(kind))
                choice.blocks[-1].pieces.append(text)
                yield from self.grew(choice, choice.blocks[-1], text)
            case Done():
                choice.done = update
                if choice.blocks:
                    yield from self.closed(choice, choice.blocks[-1], update.reason == "length")
                yield from self.finished(choice)

    def frame(self, chunk: Chunk) -> bytes:
        if isinstance(chunk, str):
            return f"{chunk}\n\n".encode()
        name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
        return b"%sdata: %s\n\n" % (name, as_json(chunk))

    def _open(self, choice: Choice, block: Block) -> Iterator[Chunk]:
        if choice.blocks:
            yield from self.closed(choice, choice.blocks[-1], False)
        choice.blocks.append(block)
        yield from self.opened(choice, block)

    @abstractmethod
    def began(self, choice: Choice) -> Iterable[Chunk]: ...

    def opened(self, choice: Choice, block: Block) -> Iterable[Chunk]:
        return ()

    @abstractmethod
    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]: ...

    def closed(self, choice: Choice, block: Block, is_cut: bool) -> Iterable[Chunk]:
        return ()

    @abstractmethod
    def finished(self, choice: Choice) -> Iterable[Chunk]: ...

    def end(self) -> Iterable[Chunk]:
        """After the last choice has finished."""
        return ()

    def refusal_as_stream(self, error: ApiError) -> list[Chunk]:
        """Empty, unless the API's clients need this refusal as events and not as a status."""
        return []

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[Chunk]: ...

    @abstractmethod
    def keep_alive(self) -> Chunk: ...

    @abstractmethod
    def whole(self) -> Json: ...


_KINDS: dict[type, Kind] = {Text: "text", Reasoning: "reasoning", Arguments: "call"}


class ChoicesWriter(Writer):
    """What chat and plain completions share."""

    id_prefix: str
    chunk_object: str

    def __init__(self, model: str, prompts: int, n: int, streams_usage: bool) -> None:
        super().__init__(model, prompts * n)
        self._id, self._n, self._streams_usage = new_id(self.id_prefix), n, streams_usage

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices}

    def chunk(self, choice: Choice, **fields: Any) -> Chunk:
        entry = {"index": choice.index, "logprobs": None, "finish_reason": None, **fields}
        chunk = self.envelope(self.chunk_object, [entry])
        return {**chunk, "usage": None} if self._streams_usage else chunk

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        ends = [choice.done for choice in self.choices]
        by_prompt = [ends[first : first + self._n] for first in range(0, len(ends), self._n)]
        read = sum(group[0].prompt_tokens for group in by_prompt)
        cached = sum(min(done.cached_tokens for done in group) for group in by_prompt)
        written = sum(done.completion_tokens for done in ends)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(done.reasoning_tokens for done in ends)
            },
        }

    def end(self) -> Iterable[Chunk]:
        if self._streams_usage:
            yield {**self.envelope(self.chunk_object, []), "usage": self.usage()}
        yield "data: [DONE]"

    def fail(self, error: ApiError) -> Iterable[Chunk]:
        return [error.for_openai(), "data: [DONE]"]

    def keep_alive(self) -> Chunk:
        return ": keep-alive"


def logprob_of(score: Score) -> float | None:
    return None if score.logprob is None else max(score.logprob, _LEAST_LOGPROB)


def logprob_entries(scores: Iterable[Score]) -> list[Json]:
    def entry(score: Score) -> Json:
        return {"token": score.text, "logprob": logprob_of(score), "bytes": list(score.data)}

    return [{**entry(score), "top_logprobs": list(map(entry, score.top))} for score in scores]
