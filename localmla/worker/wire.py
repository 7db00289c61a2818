"""What a worker and its parent say to each other. Both ends are ours, so it is pickled."""

import pickle
import struct
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from localmla.chat.ask import Ask, Update
from localmla.engine.options import Options
from localmla.errors import LocalmlaError

if TYPE_CHECKING:
    from localmla.engine.events import Load
    from localmla.engine.experts.report import ExpertReport

HEADER = struct.Struct("<Q")  # the size of the pickle that follows


class Start(NamedTuple):
    folder: Path
    options: Options


class Submit(NamedTuple):
    ask: Ask


class Tokenize(NamedTuple):
    ask: Ask
    bos: bool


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
    lanes: int
    kernels: str


class Tokens(NamedTuple):
    ids: list[int]


class Figures(NamedTuple):
    load: "Load"
    experts: "ExpertReport | None"  # None unless a GPU holds only some of them


Command = Start | Submit | Tokenize | Measure | Cancel | Stop
Answer = Notice | Task | Advanced | Ready | Tokens | Figures | Update | LocalmlaError
# A command goes down with a number, and a batch of answers comes up, each with its command's.
Batch = list[tuple[int, Answer]]


def frame(message: tuple[int, Command] | Batch) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
