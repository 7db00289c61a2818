"""What a worker and its parent say to each other."""

import traceback
from typing import TYPE_CHECKING, NamedTuple

from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Update
from localmla.engine.options import Options
from localmla.engine.request import Sampling
from localmla.errors import LocalmlaError
from localmla.retrieval.request import RetrievalRequest, Retrieved
from localmla.store.runnable import Runnable

if TYPE_CHECKING:
    from localmla.engine.events import Load
    from localmla.engine.offload.report import ExpertReport


class Start(NamedTuple):
    model: Runnable
    options: Options
    retrieves: bool = False  # whether it is to be an embedder or a reranker, or else a chat model


class Submit(NamedTuple):
    request: GenerationRequest


class Tokenize(NamedTuple):
    request: GenerationRequest
    bos: bool


class CountTokens(NamedTuple):
    """Asks for `TokenCount`."""

    request: GenerationRequest


class Detokenize(NamedTuple):
    """Asks for `Detokenized`."""

    tokens: list[int]


class Retrieve(NamedTuple):
    """Asks for `Retrieved`. An embedder or a reranker takes no other work."""

    request: RetrievalRequest


class Retune(NamedTuple):
    """Changes the reply to the `Submit` with the same number."""

    sampling: Sampling
    max_tokens: int | None


class Describe(NamedTuple):
    """Asks for `Defaults`."""


class Measure(NamedTuple):
    """Asks for `Figures`."""


class Cancel(NamedTuple):
    """Ends the work of the command with the same number."""


class Stop(NamedTuple):
    """Asks the worker to close its engine and end."""


class Notice(NamedTuple):
    text: str


class Task(NamedTuple):
    description: str
    total: float


class Advanced(NamedTuple):
    amount: float


class Ready(NamedTuple):
    context: int
    kernels: str
    ram_bytes: int = 0  # that the plan counts on, with a full cache
    vram_bytes: int = 0
    is_all_in_vram: bool = False


class Defaults(NamedTuple):
    sampling: Sampling  # the checkpoint's, or the user's settings where there are any
    has_thinking_switch: bool
    has_effort_dial: bool


class Tokens(NamedTuple):
    ids: list[int]


class Detokenized(NamedTuple):
    text: str


class TokenCount(NamedTuple):
    tokens: int


class Figures(NamedTuple):
    load: "Load"
    experts: "ExpertReport | None"  # None for a dense model
    ram_bytes: int
    vram_bytes: int  # that torch holds


Command = (
    Start
    | Submit
    | Tokenize
    | CountTokens
    | Detokenize
    | Retrieve
    | Retune
    | Describe
    | Measure
    | Cancel
    | Stop
)
Answer = (
    Notice
    | Task
    | Advanced
    | Ready
    | Defaults
    | Tokens
    | TokenCount
    | Detokenized
    | Retrieved
    | Figures
    | Update
    | LocalmlaError
)
# A command goes down with a number, and a batch of answers comes up, each with its command's.
Batch = list[tuple[int, Answer]]


def as_answer(error: Exception) -> LocalmlaError:
    """A bug's traceback goes to the log, and only its name to the caller."""
    if isinstance(error, LocalmlaError):
        return error
    traceback.print_exception(error)
    return LocalmlaError(f"A bug in localmla ended this request: {type(error).__name__}.")
