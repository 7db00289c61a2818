"""Joins a model's tokenizer and template to an engine."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localmla.chat.answer import Answer
from localmla.chat.ask import Ask, Piece, PromptTooLongError, Reasoning, Text
from localmla.chat.defaults import choose_sampling, end_tokens
from localmla.chat.encoder import Encoder
from localmla.chat.messages import Message, check_messages
from localmla.chat.reply import THINK_OPEN, Detokenizer, ReplyParser
from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.settings import Settings
from localmla.engine.engine import Engine, summarize
from localmla.engine.events import Event, Finished, Token
from localmla.engine.request import Request, check_length
from localmla.errors import InputError

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
# Ends of a turn that some checkpoints' configs leave out.
_TURN_ENDS = ("<|im_end|>", "<|user|>", "<|observation|>")


class Turn(NamedTuple):
    request: Request
    stops: Sequence[str]
    in_reasoning: bool


class Chat:
    def __init__(self, folder: Path) -> None:
        self.encoder = encoder = Encoder(folder)
        self.tokenizer = encoder.tokenizer
        self.generation = Settings.read(folder / "generation_config.json", optional=True)
        added, eos = self.tokenizer.added, encoder.names.get("eos_token")
        ends = {added[text] for text in (eos, *_TURN_ENDS) if text in added}
        self.end_tokens = ends | end_tokens(Settings.read(folder / "config.json"), self.generation)

    def turn(
        self,
        messages: Sequence[Message],
        max_tokens: int | None,
        stop: str | Sequence[str] | None,
        sampling: Mapping[str, Any],
        keep_routing: bool = False,
    ) -> Turn:
        """Checks everything that needs no engine."""
        check_messages(messages)
        text = self.encoder.render(messages)
        prompt = self.encoder.encode(text)
        chosen = choose_sampling(self.generation, sampling)
        request = Request(
            prompt, max_tokens, chosen, frozenset(self.end_tokens), keep_routing=keep_routing
        )
        return Turn(request, _checked_stops(stop), text.rstrip().endswith(THINK_OPEN))

    def reply(self, engine: Engine, turn: Turn) -> Generator[Event, None, None]:
        """The engine's events, with their text filled in."""
        detokenizer = Detokenizer(self.tokenizer)
        parser = ReplyParser(turn.stops, turn.in_reasoning)
        job = engine.submit(turn.request)
        count = 0
        with contextlib.closing(engine.events(job)) as events:
            for event in events:
                if isinstance(event, Token):
                    count += 1
                    pieces = parser.add(detokenizer.add(event.token_id))
                    yield dataclasses.replace(event, **_texts(pieces))
                    if parser.stopped:
                        engine.cancel(job)
                        yield dataclasses.replace(summarize(job, "stop"), completion_tokens=count)
                        return
                elif isinstance(event, Finished):
                    pieces = parser.add(detokenizer.flush(), last=True)
                    reason = "stop" if parser.stopped else event.finish_reason
                    yield dataclasses.replace(event, finish_reason=reason, **_texts(pieces))
                else:
                    yield event

    def tokenize(self, ask: Ask, bos: bool = True) -> list[int]:
        if ask.prompt is None:
            messages = [{"role": m.role, "content": m.content} for m in ask.messages]
            check_messages(messages)
            return self.encoder.encode(self.encoder.render(messages))
        if not isinstance(ask.prompt, str):
            return list(ask.prompt)
        return self.encoder.encode(ask.prompt) if bos else self.tokenizer.encode(ask.prompt)

    def prepare(self, ask: Ask, architecture: Architecture, context: int) -> Answer:
        prompt = self.tokenize(ask)
        try:
            check_length(len(prompt), context, architecture.max_context)
        except InputError as error:
            raise (
                PromptTooLongError(str(error), len(prompt), context) if prompt else error
            ) from None
        request = Request(
            prompt,
            1 if ask.max_tokens == 0 else ask.max_tokens,
            choose_sampling(self.generation, ask.sampling),
            frozenset(self.end_tokens),
            logprobs=ask.logprobs,
            scores_prompt=ask.echo and ask.logprobs is not None,
            logit_bias=ask.logit_bias,
        )
        parser = ReplyParser(_checked_stops(ask.stop), False, ask.prompt is not None)
        return Answer(ask, request, self.tokenizer, parser)


def _texts(pieces: Sequence[Piece]) -> dict[str, Any]:
    return {
        "text": "".join(piece.text for piece in pieces if isinstance(piece, Text)),
        "reasoning": "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
    }


def _checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [] if stop is None else [stop]
    texts = [text for text in stops if isinstance(text, str)]
    if (
        len(texts) < len(stops)
        or len(texts) > MAX_STOPS
        or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts)
    ):
        raise InputError(
            f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters."
        )
    return texts
