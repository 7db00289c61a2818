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

_TOKENS_A_COLUMN = 8  # at most, which leaves a tiny model a part of the text
_TEXTS_A_CHAT = 5


def _file() -> str:
    return resources.files(__package__).joinpath("built_in.toml").read_text("utf-8")


def text_sha256() -> str:
    return hashlib.sha256(_file().encode()).hexdigest()


def built_in_passages(encoder: Encoder, architecture: Architecture) -> list[Passage]:
    def chat(question: str, answer: str) -> Passage:
        turns: Document = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        try:
            return encode(turns, encoder, architecture)
        except (ModelError, InputError):  # a base model has no template
            return encode(f"{question}\n\n{answer}", encoder, architecture)

    documents = tomllib.loads(_file())
    passages = [encode(text, encoder, architecture) for text in documents["texts"]]
    for place, turns in zip(itertools.count(1, _TEXTS_A_CHAT + 1), documents["chats"]):
        passages.insert(place, chat(*turns))
    kept, room = [], _TOKENS_A_COLUMN * architecture.hidden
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
        self._visit, self._routing = self._enter_next()

    def at_mlps(self, layer: int) -> tuple[LayerVisit, Routing | None]:
        """The layer's first visit, once its mixer has run."""
        while self._visit.number != layer:
            self._visit.run_mlps(self._routing)
            self._visit, self._routing = self._enter_next()
        return self._visit, self._routing

    def _enter_next(self) -> tuple[LayerVisit, Routing | None]:
        visit = LayerVisit(self._walk, next(self._ahead))
        visit.run_mixer()
        return visit, visit.route()
