"""The Python interface."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from localmla.engine.events import Event
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.reporting import Reporter
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, locate
from localmla.store.making import Cost

if TYPE_CHECKING:
    from torch import Tensor

    from localmla.chat.chat import Chat
    from localmla.engine.engine import Engine


class Model:
    """A loaded model, as `load` returns it. Use it from one thread at a time."""

    def __init__(self, folder: Path, engine: "Engine") -> None:
        self._folder = folder
        self._engine = engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory and threads."""
        self._engine.close()

    def logits(self, token_ids: Iterable[int]) -> "Tensor":
        """float32 `[tokens, vocabulary]`, on the CPU."""
        try:
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise InputError("Token ids must be one flat sequence of whole numbers.") from None
        return self._engine.logits(ids)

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
        turn = self._chat.turn(messages, max_tokens, stop, sampling, return_routed_experts)
        return self._chat.reply(self._engine, turn)

    @cached_property
    def _chat(self) -> "Chat":
        from localmla.chat.chat import Chat

        return Chat(self._folder)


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
