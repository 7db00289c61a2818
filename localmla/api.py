"""The Python interface."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from localmla.chat.efforts import read_effort
from localmla.chat.messages import read_messages
from localmla.chat.queue import RequestQueue
from localmla.chat.request import NO_LIMIT, GenerationRequest
from localmla.engine.events import Event
from localmla.engine.options import Options
from localmla.engine.request import check_whole
from localmla.errors import InputError
from localmla.reporting import Reporter
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, runnable
from localmla.store.making import Cost
from localmla.store.runnable import Runnable

if TYPE_CHECKING:
    from torch import Tensor

    from localmla.chat.processor import ChatProcessor
    from localmla.engine.engine import Engine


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

    def close(self) -> None:
        """Free the model's memory and threads. Unfinished replies end with an error."""
        self._queue.close()

    def logits(self, token_ids: Iterable[int]) -> "Tensor":
        """float32 `[tokens, vocabulary]`, on the CPU."""
        try:
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise InputError("Token ids must be one flat sequence of whole numbers.") from None

        def compute() -> Generator["Tensor", None, None]:
            yield self._engine.logits(ids)

        [logits] = self._queue.run(compute())
        return logits

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        reasoning_effort: str | None = None,
        return_routed_experts: bool = False,
        **sampling: float | None,
    ) -> Generator[Event, None, None]:
        """Stream a reply. Closing the generator stops the work."""
        if max_tokens not in (None, NO_LIMIT):
            check_whole("max_tokens", max_tokens, 1)
        request = GenerationRequest(
            messages=read_messages(messages),
            max_tokens=max_tokens,
            stop=() if stop is None else stop,
            effort=read_effort(reasoning_effort),
            sampling=sampling,
            keep_routing=return_routed_experts,
        )
        generation = self._processor.prepare_for(self._engine, request)
        return self._queue.run(generation.stream(self._engine))

    @cached_property
    def _processor(self) -> "ChatProcessor":
        """Made on first use, since `logits` needs no tokenizer."""
        return self._source.chat_processor(self._engine.architecture)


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
) -> Model:
    """Load a model by name, or a folder or a GGUF file, pulling it if that is under 5 GB.

    `base` lends a GGUF file its config and tokenizer.
    """
    options = Options(device, threads, vram, context, kv_cache, ram=ram, speculate=speculate)
    source = runnable(model, Reporter(), _refuse_large, base)

    from localmla.engine.startup import start_engine

    return Model(source, start_engine(source.open(Reporter()), options, Reporter()))


def _refuse_large(cost: Cost) -> None:
    if cost.download_bytes > LARGE_DOWNLOAD_BYTES:
        raise InputError(
            f"{cost.name} is not installed, and is a download of "
            f"{show_file_size(cost.download_bytes)}. Run `localmla pull {cost.name}` first."
        )
