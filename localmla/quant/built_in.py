"""The text that comes with localmla, and a walk of it through the layers as they are written.

The walk reads only the result. So it needs no source that has been deleted, and a run that
resumes gets the same inputs as the one that was stopped.
"""

import hashlib
import itertools
import tomllib
from collections.abc import Callable, Sequence
from importlib import resources

import torch

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.reader import WeightSource
from localmla.engine.kernels.weights import Routing
from localmla.errors import InputError, ModelError
from localmla.quant.backends import real_backend
from localmla.quant.corpus import Document
from localmla.quant.passages import PASSAGE_TOKENS, Passage, encode
from localmla.quant.walk import LayerVisit, Walk

_TOKENS_A_COLUMN = 8  # at most for each file, which leaves a tiny model a part of the text
_TEXTS_A_CHAT = 5


def _files(longer: bool) -> list[str]:
    names = ("built_in.toml", "built_in_more.toml")[: 1 + longer]
    return [resources.files(__package__).joinpath(name).read_text("utf-8") for name in names]


def text_sha256(longer: bool = False) -> str:
    return hashlib.sha256("".join(_files(longer)).encode()).hexdigest()


def built_in_passages(
    encoder: Encoder, architecture: Architecture, longer: bool = False
) -> list[Passage]:
    """The shorter text keeps a plain `pull` quick."""

    def chat(question: str, answer: str) -> Passage:
        turns: Document = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        try:
            return encode(turns, encoder, architecture)
        except (ModelError, InputError):  # a base model has no template
            return encode(f"{question}\n\n{answer}", encoder, architecture)

    files = list(map(tomllib.loads, _files(longer)))
    passages = [encode(text, encoder, architecture) for file in files for text in file["texts"]]
    chats = (turns for file in files for turns in file["chats"])
    for place, turns in zip(itertools.count(1, _TEXTS_A_CHAT + 1), chats):
        passages.insert(place, chat(*turns))
    kept, room = [], _TOKENS_A_COLUMN * len(files) * architecture.hidden
    for passage in passages:
        if start := passage[: min(room, PASSAGE_TOKENS, architecture.max_context)]:
            kept.append(start)
            room -= len(start)
    return kept


class Follower:
    """Goes only as far as it is asked to. It is short work, and stays on the CPU."""

    def __init__(
        self,
        open_result: Callable[[Sequence[int]], WeightSource],
        passages: Sequence[Passage],
        threads: int | None,
    ) -> None:
        """`open_result` takes the tokens that occur, and numbers them from 0."""
        vocabulary = sorted({token for passage in passages for token in passage})
        numbers = {token: number for number, token in enumerate(vocabulary)}
        result = open_result(vocabulary)
        passages = [[numbers[token] for token in passage] for passage in passages]
        backend = real_backend(result, torch.device("cpu"), threads)
        self._walk = Walk(result, passages, backend, vocabulary)
        self._ahead = iter(result.architecture.visits)
        self._layer = next(self._ahead)
        self._entered: tuple[LayerVisit, Routing | None] | None = None

    def try_mixer(self, layer: int) -> LayerVisit:
        """The layer's first visit, in a fork of the walk: its mixer may yet be written anew."""
        self._reach(layer)
        return LayerVisit(self._walk.fork(), layer)

    def at_mlps(self, layer: int) -> tuple[LayerVisit, Routing | None]:
        """The layer's first visit, once its mixer has run."""
        self._reach(layer)
        return self._enter()

    def _reach(self, layer: int) -> None:
        while self._layer != layer:
            visit, routing = self._enter()
            visit.run_mlps(routing)
            self._layer, self._entered = next(self._ahead), None

    def _enter(self) -> tuple[LayerVisit, Routing | None]:
        if not self._entered:
            visit = LayerVisit(self._walk, self._layer)
            visit.run_mixer()
            self._entered = visit, visit.route()
        return self._entered
