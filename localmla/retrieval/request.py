"""What an embedder or a reranker is asked, and what it answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from localmla.chat.messages import MAX_PROMPT_CHARACTERS
from localmla.engine.request import check_whole
from localmla.errors import InputError, refusing_because

MAX_TEXTS = 2048  # as at OpenAI
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class RetrievalRequest:
    texts: Sequence[str]
    query: str | None = None  # with one, the texts are scored against it, and not embedded
    truncates: bool = False  # whether a text that is too long is cut, or else refused
    prompt_name: str | None = None  # of a prefix in the model's config, such as `query`
    dimensions: int | None = None  # keeps the first so many, and normalizes again
    normalizes: bool = False  # even if the model itself does not

    def __post_init__(self) -> None:
        with refusing_because("its texts are not valid, too many or too long"):
            every = [*self.texts, "" if self.query is None else self.query]
            if isinstance(self.texts, str) or not all(isinstance(text, str) for text in every):
                raise InputError("Give a list of texts, each of them a string.")
            # A query is read once with each text.
            size = sum(map(len, self.texts)) + len(self.texts) * len(every[-1])
            if len(self.texts) > MAX_TEXTS or size > MAX_PROMPT_CHARACTERS:
                raise InputError(
                    f"There are {len(self.texts)} texts, of {size} characters. Send at most "
                    f"{MAX_TEXTS}, of {MAX_PROMPT_CHARACTERS} characters in all."
                )
            if any(map(_SURROGATE.search, every)):
                raise InputError("A text is not valid Unicode. Give it as UTF-8.")
        if self.dimensions is not None:
            check_whole("dimensions", self.dimensions, 1)


class Retrieved(NamedTuple):
    """An embedder gives `vectors`, and a reranker `scores` from 0 to 1, in the texts' order."""

    vectors: list[list[float]]
    scores: list[float]
    tokens: int  # that the model has read
    truncated: list[int]  # the indexes of the texts that were cut
