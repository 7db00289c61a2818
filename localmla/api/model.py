"""`load`, and the model that it returns."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, Unpack

from localmla.api.formats import Parse
from localmla.api.loading import at_hand
from localmla.api.progress import progress_bar
from localmla.api.replies import Reply, Stream
from localmla.api.settings import ChatSettings, CompletionSettings, read_settings
from localmla.chat.messages import Message, read_messages
from localmla.chat.queue import RequestQueue
from localmla.chat.request import ChatMessage, GenerationRequest
from localmla.engine.options import MAX_SEQUENCES, Options
from localmla.engine.request import check_whole
from localmla.errors import InputError, LocalmlaError
from localmla.reporting import Reporter
from localmla.store.runnable import Runnable

if TYPE_CHECKING:
    from torch import Tensor

    from localmla.api.writing import Writer
    from localmla.chat.processor import ChatProcessor
    from localmla.engine.engine import Engine

_BATCH = 16


class Model:
    """A loaded model, as `load` returns it. Threads may share it: their requests take turns."""

    def __init__(self, source: Runnable, engine: "Engine") -> None:
        self._source = source
        self._engine = engine
        self._queue = RequestQueue(engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply."""
        return self._engine.plan.context

    def close(self) -> None:
        """Free the model's memory and threads. Unfinished replies end with an error."""
        self._queue.close()

    def logits(self, token_ids: Iterable[int]) -> "Tensor":
        """float32 `[tokens, vocabulary]`, on the CPU."""
        ids = self._checked_ids(token_ids)

        def compute() -> Generator["Tensor", None, None]:
            yield self._engine.logits(ids)

        [logits] = self._queue.run(compute())
        return logits

    def chat(self, messages: Sequence[Message], **settings: Unpack[ChatSettings]) -> Stream:
        """Stream a reply. `.reply()` gives all of it, and closing the stream stops the work."""
        request, parse = read_settings(settings, ChatSettings)
        return self._stream(replace(request, messages=read_messages(messages)), parse)

    def complete(
        self, prompt: str | Iterable[int], **settings: Unpack[CompletionSettings]
    ) -> Stream:
        """Stream what follows raw text or token ids, or lies between the text and a `suffix`."""
        request, parse = read_settings(settings, CompletionSettings)
        raw = prompt if isinstance(prompt, str) else self._checked_ids(prompt)
        return self._stream(replace(request, prompt=raw), parse)

    def chat_many(
        self,
        conversations: Iterable[Sequence[Message]],
        *,
        progress: bool = True,
        **settings: Unpack[ChatSettings],
    ) -> list[Reply]:
        """A reply for each conversation, in order. One that has failed has its `error` set."""
        from localmla.api.writing import write_many

        request, parse = read_settings(settings, ChatSettings)
        listed = _listed(conversations)
        # A mistake in the settings is the caller's, and not one of each conversation.
        trial = replace(request, messages=[ChatMessage("user", ".")], continues=False)
        self._processor.prepare(trial)
        replies = [Reply() for _ in listed]

        def writer_for(number: int) -> "Writer":
            messages = read_messages(listed[number])
            return self._writer(replace(request, messages=messages), replies[number], parse)

        work = self._queue.run(write_many(self._engine, replies, writer_for))
        with progress_bar(len(replies), progress) as show:
            try:
                for done in work:
                    show(done)
            except LocalmlaError as error:  # such as `close`, which takes no finished reply along
                for reply in (each for each in replies if each.finish_reason == "error"):
                    reply.error = reply.error or error
            finally:
                work.close()
        if errors := [reply.error for reply in replies if reply.error]:
            failed = f"{len(errors)} of {len(replies)} replies have failed"
            Reporter().notice(f"{failed}: see their `error`. The first: {errors[0]}")
        return replies

    def tokenize(
        self, prompt: str | Sequence[Message], **settings: Unpack[ChatSettings]
    ) -> list[int]:
        """The ids that `complete` makes of a text, or `chat` of messages with these settings."""
        request, _ = read_settings(settings, ChatSettings)
        if isinstance(prompt, str):
            return self._processor.tokenize(replace(request, prompt=prompt))
        return self._processor.tokenize(replace(request, messages=read_messages(prompt)))

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return self._processor.detokenize(self._checked_ids(token_ids))

    @cached_property
    def _processor(self) -> "ChatProcessor":
        """Made on first use, since `logits` needs no tokenizer."""
        return self._source.chat_processor(self._engine.architecture)

    def _stream(self, request: GenerationRequest, parse: Parse | None) -> Stream:
        from localmla.api.writing import write_one

        writer = self._writer(request, Reply(), parse)
        return Stream(self._queue.run(write_one(self._engine, writer)), writer.reply)

    def _writer(self, request: GenerationRequest, reply: Reply, parse: Parse | None) -> "Writer":
        from localmla.api.writing import Writer  # it imports torch

        return Writer(self._processor.prepare_for(self._engine, request), reply, parse)

    def _checked_ids(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise InputError("Token ids must be one flat sequence of whole numbers.") from None
        last = self._engine.architecture.vocabulary - 1
        if (wrong := next((token for token in ids if not 0 <= token <= last), None)) is not None:
            raise InputError(f"{wrong} is no token id. They run from 0 to {last}.")
        return ids


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    context: int | None = None,
    vram: str | int | None = None,
    ram: str | int | None = None,
    threads: int | None = None,
    kv_cache: str = "auto",
    speculate: str = "auto",
    base: str | os.PathLike[str] | None = None,
    batch: int = _BATCH,
) -> Model:
    """Load a model by name, or a folder or a GGUF file, pulling it if that is under 5 GB.

    `base` lends a GGUF file its config and tokenizer. `batch` is the most replies that `chat_many`
    writes at once.
    """
    check_whole("batch", batch, 1)
    if batch > MAX_SEQUENCES:
        raise InputError(f"batch is {batch}. Choose at most {MAX_SEQUENCES}.")
    options = Options(device, threads, vram, context, kv_cache, ram=ram, speculate=speculate)
    options = replace(options, max_sequences=batch, shares_context=True)
    source = at_hand(model, None, base)

    from localmla.engine.startup import start_engine

    return Model(source, start_engine(source.open(Reporter()), options, Reporter()))


def _listed(conversations: Iterable[Sequence[Message]]) -> list[Sequence[Message]]:
    """Refuses one conversation, or bare prompts, in place of a list of conversations."""
    listed = list(conversations) if isinstance(conversations, Iterable) else [{}]
    if listed and all(isinstance(each, str | Mapping) for each in listed):
        raise InputError(
            "chat_many takes conversations, each a list of messages. Write "
            '[[{"role": "user", "content": prompt}] for prompt in prompts].'
        )
    return listed
