"""What the screens know of whatever writes the replies."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from typing import TYPE_CHECKING, NamedTuple, get_args

from localmla.chat.updates import Update
from localmla.errors import ModelError
from localmla.reporting import Reporter
from localmla.retrieval.layout import RetrievalKind
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.knobs import Values

if TYPE_CHECKING:
    from localmla.engine.offload.report import ExpertReport

ALTERNATIVES = 5  # that come with each token
Agrees = Callable[[str], Awaitable[bool]]  # puts a question to the user


def can_chat(name: str) -> bool:
    """An installed embedder or reranker has its kind in its name, in place of a scheme."""
    return name.rpartition(":")[2] not in get_args(RetrievalKind)


class NoAnswerError(ModelError):
    """From a server, which may have stopped."""


class Offer(NamedTuple):
    """A model to choose."""

    name: str
    about: str = ""
    size_bytes: int = 0
    download_bytes: int = 0  # none once it is installed
    runs: str = ""
    recommended: bool = False
    holder: str = ""  # the other app that has it
    problem: str = ""  # for which it cannot run
    rank: int = 0  # the catalogue's
    table_bytes: int = 0  # of its size, those that take no memory


class Profile(NamedTuple):
    """A model that is ready."""

    name: str
    knobs: Collection[str]  # those that it has
    defaults: Values  # as far as they are known
    context: int | None = None
    kernels: str = ""


class Readings(NamedTuple):
    """None is what cannot be known."""

    context: int | None = None
    ram_bytes: int | None = None
    vram_bytes: int | None = None
    experts: "ExpertReport | None" = None


class Backend(ABC):
    """One model at a time, and one reply at a time. What goes wrong is a `LocalmlaError`."""

    url = ""  # of a server

    @property
    @abstractmethod
    def is_loaded(self) -> bool:
        """Not before `load`, nor after a crash, nor once the model's files have changed."""

    @abstractmethod
    async def offers(self) -> list[Offer]: ...

    async def has(self, name: str) -> bool:
        """Whether it could be loaded with no download."""
        return any(each.name == name and not each.download_bytes for each in await self.offers())

    @abstractmethod
    async def fetch(self, name: str, reporter: Reporter, agrees: Agrees) -> None:
        """Pulls it if need be. The model that is loaded stays, however this ends."""

    @abstractmethod
    async def load(self, name: str, reporter: Reporter) -> Profile:
        """In place of the last one. It may be cancelled."""

    @abstractmethod
    def reply(self, chat: Chat, chosen: Values, wants_scores: bool) -> AsyncGenerator[Update, None]:
        """The chat's last. Ends with `Done`; closing it stops the work. Scores may come unasked."""

    @abstractmethod
    def retune(self, chosen: Values) -> None:
        """For the reply that is being written, where that can be done."""

    @abstractmethod
    async def readings(self) -> Readings: ...

    @abstractmethod
    async def close(self) -> None: ...
