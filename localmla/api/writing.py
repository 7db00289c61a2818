"""Steps the engine for one reply or for many. Closing a generator here stops its work."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

from localmla.api.formats import Parse
from localmla.api.replies import Reply, ToolCall
from localmla.chat.generation import Generation
from localmla.chat.updates import Arguments, CallStart, Done, Reasoning, Scores, Text, Update
from localmla.engine.engine import Engine
from localmla.engine.events import Event, Finished
from localmla.errors import LocalmlaError

# Fields of `Done`. `Finished` gets all of these, and a `Reply` the counts.
_COUNTS = ("looped", "prompt_tokens", "cached_tokens", "completion_tokens")
_FIGURES = ("prefill_tps", "decode_tps", "drafted_tokens", "accepted_tokens")


class Writer:
    """Makes public events of a generation's updates, and fills in the reply as it goes."""

    def __init__(self, generation: Generation, reply: Reply, parse: Parse | None) -> None:
        self.generation, self.reply, self._parse = generation, reply, parse
        self.is_finished = False
        self._call: ToolCall | None = None  # whose arguments are still arriving

    def begin(self, engine: Engine) -> None:
        self._take(self.generation.begin(engine))

    def read(self, engine: Engine) -> Iterator[Event]:
        """What has happened since the last call."""
        for event, updates in self.generation.read_events(engine):
            texts, calls = self._take(updates)
            if not isinstance(event, Finished):
                yield replace(event, **texts) if texts else event
                texts = {}
            yield from calls
            if updates and isinstance(done := updates[-1], Done):
                self._finish(done)
                yield Finished(
                    finish_reason=done.reason,
                    routed_experts=event.routed_experts if isinstance(event, Finished) else None,
                    **{name: getattr(done, name) for name in (*_COUNTS, *_FIGURES)},
                    **texts,
                )

    def _take(self, updates: Iterable[Update]) -> tuple[dict[str, Any], list[ToolCall]]:
        """The new `text` and `reasoning`, if there are any, and the calls that are now over."""
        reply, text, reasoning, calls = self.reply, "", "", []
        for update in updates:
            if self._call and isinstance(update, Text | Reasoning | CallStart | Done):
                calls.append(self._call)
                self._call = None
            match update:
                case Text():
                    text += update.text
                case Reasoning():
                    reasoning += update.text
                case CallStart():
                    call_id = f"call_{uuid.uuid4().hex[:24]}"
                    self._call = ToolCall(id=call_id, name=update.name, arguments="")
                case Arguments() if self._call:
                    self._call = replace(self._call, arguments=self._call.arguments + update.text)
                case Scores():
                    scores = reply.prompt_logprobs if update.of_prompt else reply.logprobs
                    scores += update.tokens
        reply.text += text
        reply.reasoning += reasoning
        reply.tool_calls += calls
        texts = {"text": text, "reasoning": reasoning}
        return {name: each for name, each in texts.items() if each}, calls

    def _finish(self, done: Done) -> None:
        reply, self.is_finished = self.reply, True
        for name in (*_COUNTS, "reasoning_tokens"):
            setattr(reply, name, getattr(done, name))
        reply.schema_violations = list(done.schema_violations)
        if self._parse and done.reason == "stop" and done.stop is None:
            reply.parsed = self._parse(reply.text)
        reply.finish_reason = done.reason


def write_one(engine: Engine, writer: Writer) -> Generator[Event, None, None]:
    try:
        writer.begin(engine)
        try:
            while not writer.is_finished:
                engine.step()
                yield from writer.read(engine)
        finally:
            engine.cancel(writer.generation.sequence)
    except LocalmlaError as error:
        writer.reply.error = error
        raise


def events_of(engine: Engine, generation: Generation) -> Generator[Event, None, None]:
    """For a reader that needs no `Reply`."""
    return write_one(engine, Writer(generation, Reply(), None))


def write_many(
    engine: Engine, replies: list[Reply], writer_for: Callable[[int], Writer]
) -> Generator[int, None, None]:
    """After each step, yields how many replies are over. A failure stays with its own reply.

    A request is prepared only once there is a slot for it, so a long list takes no more memory.
    """
    running: list[Writer] = []
    begun = 0
    try:
        while running or begun < len(replies):
            if begun < len(replies) and len(running) < engine.plan.max_sequences:
                try:
                    (writer := writer_for(begun)).begin(engine)
                    running.append(writer)
                except Exception as error:
                    replies[begun].error = _explained(error)
                begun += 1
            else:
                _step(engine, running)
                running = [each for each in running if not (each.is_finished or each.reply.error)]
            yield begun - len(running)
    finally:
        for writer in running:
            engine.cancel(writer.generation.sequence)


def _step(engine: Engine, running: list[Writer]) -> None:
    try:
        engine.step()
    except LocalmlaError as error:  # the engine goes on with those that it had not begun
        if not (ended := [each for each in running if each.generation.sequence.ended]):
            raise
        for writer in ended:
            writer.reply.error = error
        return
    for writer in running:
        try:
            for _ in writer.read(engine):
                pass
        except Exception as error:
            writer.reply.error = _explained(error)
            engine.cancel(writer.generation.sequence)


def _explained(error: Exception) -> LocalmlaError:
    """Such as that of a Pydantic model's own validator, which must not end the other replies."""
    if isinstance(error, LocalmlaError):
        return error
    explained = LocalmlaError(f"This reply has ended with {error!r}.")
    explained.__cause__ = error
    return explained
