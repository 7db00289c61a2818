"""Joins a model's tokenizer and template to an engine."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localmla.chat.ask import Piece, Reasoning, Text
from localmla.chat.checks import checked_stops
from localmla.chat.defaults import choose_sampling, end_tokens
from localmla.chat.encoder import Encoder
from localmla.chat.markups.base import THINK_OPEN
from localmla.chat.messages import Message, check_messages
from localmla.chat.reply import Detokenizer, Outline, ReplyParser
from localmla.checkpoint.settings import Settings
from localmla.engine.engine import Engine, summarize
from localmla.engine.events import Event, Finished, Token
from localmla.engine.request import Request, Sampling

# Ends of a turn that some checkpoints' configs leave out.
_TURN_ENDS = ("<|im_end|>", "<|user|>", "<|observation|>")


class Turn(NamedTuple):
    request: Request
    outline: Outline


class Chat:
    def __init__(self, folder: Path, preferred: Mapping[str, Any] | None = None) -> None:
        """`preferred` sampling settings replace the checkpoint's."""
        self._preferred = preferred or {}
        self.encoder = encoder = Encoder(folder)
        self.tokenizer = encoder.tokenizer
        self.generation = Settings.read(folder / "generation_config.json", optional=True)
        added, eos = self.tokenizer.added, encoder.names.get("eos_token")
        ends = {added[text] for text in (eos, *_TURN_ENDS) if text in added}
        self.end_tokens = ends | end_tokens(Settings.read(folder / "config.json"), self.generation)

    def sampling(self, chosen: Mapping[str, Any]) -> Sampling:
        """None is no choice."""
        left = {name: value for name, value in self._preferred.items() if chosen.get(name) is None}
        return choose_sampling(self.generation, {**chosen, **left})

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
        chosen = self.sampling(sampling)
        request = Request(
            prompt, max_tokens, chosen, frozenset(self.end_tokens), keep_routing=keep_routing
        )
        thinks = text.rstrip().endswith(THINK_OPEN)
        return Turn(request, Outline(checked_stops(stop), "reasoning" if thinks else "open"))

    def reply(self, engine: Engine, turn: Turn) -> Generator[Event, None, None]:
        """The engine's events, with their text filled in."""
        detokenizer = Detokenizer(self.tokenizer)
        parser = ReplyParser(turn.outline)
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
                    pieces = parser.add("", last=True)
                    reason = "stop" if parser.stopped else event.finish_reason
                    yield dataclasses.replace(event, finish_reason=reason, **_texts(pieces))
                else:
                    yield event


def _texts(pieces: Sequence[Piece]) -> dict[str, Any]:
    return {
        "text": "".join(piece.text for piece in pieces if isinstance(piece, Text)),
        "reasoning": "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
    }
