"""OpenAI's `/v1/completions`."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from pydantic import StrictInt, field_validator

from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Score
from localmla.errors import InputError
from localmla.server.apis.fields import Json, Many
from localmla.server.apis.formats import PLAIN_TEXT, ResponseFormat
from localmla.server.apis.generation import Alternatives, Choices, Limit
from localmla.server.apis.writer import Block, Choice, ChoicesWriter, Chunk, logprob_of

MAX_SEQUENCES = 128  # prompts times n
_USUAL_LIMIT = 16  # as at OpenAI


class CompletionRequest(Choices):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    suffix: str = ""
    max_tokens: Limit | None = None
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int = 1
    response_format: ResponseFormat = PLAIN_TEXT
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _off_if_false(cls, given: object) -> object:
        """It would count as 0, which asks for each token's own."""
        return None if given is False else given

    @property
    def prompts(self) -> Sequence[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt

    def to_requests(self) -> list[GenerationRequest]:
        if self.best_of > self.n:
            raise InputError("A best_of above n is not supported. Ask for n choices with logprobs.")
        if not self.add_special_tokens and isinstance(self.prompts[0], str):
            raise InputError("add_special_tokens cannot be false here. Send token ids instead.")
        if (count := len(self.prompts) * self.n) > MAX_SEQUENCES:
            raise InputError(
                f"Prompts times n is {count}. Ask for at most {MAX_SEQUENCES} at once."
            )
        shared = GenerationRequest(
            max_tokens=self.token_limit(_USUAL_LIMIT),
            suffix=self.suffix or None,
            echo=self.echo,
            logprobs=self.logprobs,
            schema=self.response_format.document,
        )
        return [request for prompt in self.prompts for request in self.each(shared, prompt=prompt)]


class CompletionWriter(ChoicesWriter):
    id_prefix, chunk_object = "cmpl-", "text_completion"

    def __init__(self, model: str, request: CompletionRequest) -> None:
        super().__init__(
            model, len(request.prompts), request.n, request.stream_options.include_usage
        )
        self._has_logprobs = request.logprobs is not None
        self._offsets = [0] * len(self.choices)

    def began(self, choice: Choice) -> Iterable[Chunk]:
        if choice.accepted.echo:
            yield self._piece(choice, choice.accepted.echo)

    def grew(self, choice: Choice, block: Block, text: str) -> Iterable[Chunk]:
        yield self._piece(choice, text)

    def finished(self, choice: Choice) -> Iterable[Chunk]:
        yield self._piece(choice, "", **choice.ending)

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "text": choice.accepted.echo + choice.text("text"),
                "logprobs": _logprobs(choice.scores, 0) if self._has_logprobs else None,
                **choice.ending,
            }
            for choice in self.choices
        ]
        return {**self.envelope("text_completion", choices), "usage": self.usage()}

    def _piece(self, choice: Choice, text: str, **fields: Any) -> Chunk:
        if scores := choice.fresh_scores():
            fields["logprobs"] = _logprobs(scores, self._offsets[choice.index])
            self._offsets[choice.index] += sum(map(_width, scores))
        return self.chunk(choice, text=text, **fields)


def _logprobs(scores: Sequence[Score], offset: int) -> Json:
    def best(score: Score) -> Json | None:
        """With the token itself, as the specification has it."""
        if score.logprob is None:
            return None
        ranked = (*score.top, score)
        found = {_spelling(each): logprob_of(each) for each in reversed(ranked)}  # the best wins
        return {_spelling(each): found[_spelling(each)] for each in ranked}

    return {
        "tokens": list(map(_spelling, scores)),
        "token_logprobs": list(map(logprob_of, scores)),
        "top_logprobs": list(map(best, scores)),
        "text_offset": list(accumulate(map(_width, scores), initial=offset))[:-1],
    }


def _width(score: Score) -> int:
    """The characters that begin in a token."""
    return sum(byte & 0xC0 != 0x80 for byte in score.data)


def _spelling(score: Score) -> str:
    """Parts of characters would all be U+FFFD, and so one key."""
    if score.text.encode() == score.data:
        return score.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.data)
