"""Cuts documents into passages: runs of tokens that a model reads from a fresh start."""

import datetime
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture
from localmla.errors import InputError, ModelError
from localmla.quant.corpus import Document, read_documents

Passage = list[int]
PASSAGE_TOKENS = 512

_PIECE_CHARACTERS = 8192  # of a long text, which is tokenized only as far as it is used
_TEMPLATE_DATE = datetime.datetime(2025, 1, 1)  # today's would change the tokens from day to day


def read_passages(
    path: Path, encoder: Encoder, architecture: Architecture, most_tokens: int
) -> list[Passage]:
    """All of a short file. Of a long one, pieces from all over it, the same on every run."""
    pieces = [piece for document in read_documents(path) for piece in _pieces(document)]
    random.Random(0).shuffle(pieces)
    length = min(PASSAGE_TOKENS, architecture.max_context)
    passages, room = [], most_tokens
    for piece in pieces:
        for passage in _cut(encode(piece, encoder, architecture), encoder.lead, length):
            if len(kept := passage[:room]) > 1:
                passages.append(kept)
                room -= len(kept)
        if room < 2:
            break
    if not passages:
        raise InputError(f"{path} has no two tokens in a row. Give a longer text.")
    return passages


def encode(
    document: Document, encoder: Encoder, architecture: Architecture, to_answer: bool = False
) -> list[int]:
    if isinstance(document, str):
        text = encoder.guard(document)
    else:
        date = _TEMPLATE_DATE.strftime
        text = encoder.render(document, add_generation_prompt=to_answer, strftime_now=date)
    tokens = encoder.encode(text)
    if max(tokens, default=0) >= architecture.vocabulary:
        raise ModelError(
            f"The tokenizer gives the id {max(tokens)}, and the model has only "
            f"{architecture.vocabulary} tokens. Copy in the model's own tokenizer."
        )
    return tokens


def _pieces(document: Document) -> Iterator[Document]:
    """A text is cut after a line where it has one, and else before a word."""
    if not isinstance(document, str):
        yield document
        return
    start = 0
    while (end := start + _PIECE_CHARACTERS) < len(document):
        half = end - _PIECE_CHARACTERS // 2
        cuts = document.rfind("\n", half, end) + 1, document.rfind(" ", half, end), end
        cut = next(cut for cut in cuts if cut > 0)
        yield document[start:cut]
        start = cut
    yield document[start:]


def _cut(tokens: Sequence[int], lead: list[int], length: int) -> Iterator[Passage]:
    step = max(1, length - len(lead))
    for start in range(len(lead), len(tokens), step):
        yield [*lead, *tokens[start : start + step]]
