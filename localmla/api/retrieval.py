"""Embedders and rerankers, which need the extra `embeddings`."""

import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from localmla.api.loading import at_hand
from localmla.chat.messages import MAX_PROMPT_CHARACTERS
from localmla.engine.request import check_whole
from localmla.errors import InputError, LocalmlaError
from localmla.files import in_short
from localmla.reporting import Reporter
from localmla.retrieval.layout import RetrievalKind
from localmla.retrieval.request import MAX_TEXTS, RetrievalRequest, Retrieved

if TYPE_CHECKING:
    from localmla.retrieval.retriever import Retriever


class Ranked(NamedTuple):
    position: int  # among the documents that were given
    score: float  # from 0 to 1
    text: str


class _Loaded:
    def __init__(self, retriever: "Retriever") -> None:
        self._retriever: Retriever | None = retriever
        self._lock = threading.Lock()
        self.context: int = retriever.context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory, once a request that is under way has ended."""
        self._retriever = None

    def _run(self, texts: list[str], request: RetrievalRequest) -> Retrieved:
        """In parts that keep to the port's limits, which a program of one's own does not need."""
        if (retriever := self._retriever) is None:
            raise LocalmlaError("This model is closed. Load it again.")
        whole = Retrieved([], [], 0, [])
        for start, part in _parts(texts, len(request.query or "")):
            try:
                with self._lock:
                    done = retriever.run(replace(request, texts=part))
            except InputError as error:
                if not start:
                    raise
                raise InputError(f"Counting from text {start} as 0: {error}") from None
            whole.vectors.extend(done.vectors)
            whole.scores.extend(done.scores)
            whole.truncated.extend(start + index for index in done.truncated)
        if cut := [str(index) for index in whole.truncated]:
            Reporter().notice(f"These texts were cut to {self.context} tokens: {in_short(cut)}.")
        return whole


class Embedder(_Loaded):
    """As `load_embedder` returns it. Threads may share it."""

    def embed(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool = False,
        prompt_name: str | None = None,
    ) -> list[list[float]]:
        """A vector for each text. One that is too long is refused, unless it may be cut."""
        request = RetrievalRequest((), None, truncate, prompt_name, dimensions, normalize)
        return self._run(_listed(texts), request).vectors


class Reranker(_Loaded):
    """As `load_reranker` returns it. Threads may share it."""

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents, those that best answer the query first."""
        if not isinstance(query, str):
            raise InputError("Give the query as a string.")
        if top_n is not None:
            check_whole("top_n", top_n, 1)
        texts = _listed(documents)
        scores = self._run(texts, RetrievalRequest((), query, truncate)).scores
        ranked = map(Ranked, range(len(texts)), scores, texts)
        return sorted(ranked, key=lambda each: -each.score)[:top_n]


def load_embedder(model: str | os.PathLike[str]) -> Embedder:
    """Load a model of sentence-transformers by name or folder, pulling it if that is under 5 GB."""
    return Embedder(_retriever(model, "embedder"))


def load_reranker(model: str | os.PathLike[str]) -> Reranker:
    """Load a cross-encoder by name or folder, pulling it if that is under 5 GB."""
    return Reranker(_retriever(model, "reranker"))


def _retriever(model: str | os.PathLike[str], kind: RetrievalKind) -> "Retriever":
    source = at_hand(model, kind)

    from localmla.retrieval.retriever import Retriever  # it imports torch

    return Retriever(source.path)


def _listed(texts: Any) -> list[str]:
    if isinstance(texts, Iterable) and not isinstance(texts, str):
        listed = list(texts)
        if all(isinstance(text, str) for text in listed):
            return listed
    raise InputError("Give a list of texts, each of them a string.")


def _parts(texts: list[str], query_characters: int) -> Iterator[tuple[int, list[str]]]:
    start = size = 0
    for index, text in enumerate(texts):
        size += len(text) + query_characters
        if index > start and (index - start == MAX_TEXTS or size > MAX_PROMPT_CHARACTERS):
            yield start, texts[start:index]
            start, size = index, len(text) + query_characters
    yield start, texts[start:]
