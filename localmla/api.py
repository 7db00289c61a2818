"""The Python interface."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from localmla.chat.messages import read_messages
from localmla.chat.queue import RequestQueue
from localmla.chat.request import NO_LIMIT, GenerationRequest
from localmla.engine.events import Event
from localmla.engine.options import Options
from localmla.engine.request import check_whole
from localmla.errors import InputError
from localmla.reporting import Reporter
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, locate
from localmla.store.making import Cost

if TYPE_CHECKING:
    from torch import Tensor

    from localmla.chat.processor import ChatProcessor
    from localmla.engine.engine import Engine


class Model:
    """A loaded model, as `load` returns it. Threads may share it: their requests take turns."""

    def __init__(self, folder: Path, engine: "Engine") -> None:
        self._folder = folder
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
            sampling=sampling,
            keep_routing=return_routed_experts,
        )
        generation = self._processor.prepare_for(self._engine, request)
        return self._queue.run(generation.stream(self._engine))

    @cached_property
    def _processor(self) -> "ChatProcessor":
        """Made on first use, since `logits` needs no tokenizer."""
        from localmla.chat.processor import ChatProcessor

        return ChatProcessor(self._folder, self._engine.architecture)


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
) -> Model:
    """Load a `name[:scheme]`, a hub `org/name` or a folder, pulling it if that is under 5 GB."""
    options = Options(device, threads, vram, context, kv_cache, ram=ram, speculate=speculate)
    folder = locate(model, Reporter(), _refuse_large)

    from localmla.checkpoint.reader import Checkpoint
    from localmla.engine.startup import start_engine

    return Model(folder, start_engine(Checkpoint(folder), options, Reporter()))


def _refuse_large(cost: Cost) -> None:
    if cost.download_bytes > LARGE_DOWNLOAD_BYTES:
        raise InputError(
            f"{cost.name} is not installed, and is a download of "
            f"{show_file_size(cost.download_bytes)}. Run `localmla pull {cost.name}` first."
        )
