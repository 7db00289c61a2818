"""Holds a reply to a grammar, with llguidance."""

import copy
import functools
import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import NamedTuple

import llguidance
import numpy as np

from localmla.chat.encoder import Encoder
from localmla.chat.reply import Finder
from localmla.errors import InputError, ModelError

_CACHED_GRAMMARS = 8  # an agent sends the same tools with every request


class Stretch(NamedTuple):
    """Free text at the head of a grammar. Finding masks for it would be slow, and of no use."""

    opener: str  # empty if the reply starts inside it
    closers: tuple[str, ...]
    may_end: bool  # whether the reply may


class Vocabulary:
    """A tokenizer of either kind, as llguidance takes it."""

    def __init__(self, encoder: Encoder, size: int, end_tokens: Collection[int]) -> None:
        if not (ends := sorted(token for token in end_tokens if 0 <= token < size)):
            raise ModelError("This model names no token that ends a reply. Set its eos_token_id.")
        self.end = ends[0]
        self.pieces = [encoder.tokenizer.piece(token) for token in range(size)]
        special = {token for token in (*encoder.controls.values(), *ends) if token < size}
        wrapper = llguidance.TokenizerWrapper(
            _Callable(
                tokens=self.pieces,
                eos_token_id=ends[0],
                bos_token_id=None,
                special_token_ids=sorted(special),
                spell=encoder.spell,
            )
        )
        self.tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends)
        self.not_ending = bitmask(set(range(size)).difference(ends))
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def guide(self, grammar: str, stretch: Stretch | None) -> "GrammarGuide":
        return GrammarGuide(self, self._compiled(grammar).deep_copy(), stretch)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which shows a schema that nothing satisfies
        _check(matcher)
        return matcher


class _Callable(SimpleNamespace):
    """llguidance reads a tokenizer's attributes, and calls it to encode."""

    def __call__(self, data: bytes) -> list[int]:
        return list(self.spell(data.decode()))


class GrammarGuide:
    def __init__(
        self, vocabulary: Vocabulary, matcher: llguidance.LLMatcher, stretch: Stretch | None
    ) -> None:
        self._vocabulary, self._matcher, self._stretch = vocabulary, matcher, stretch
        self._closers = Finder(stretch.closers if stretch else ())
        self._unopened = stretch.opener if stretch else ""  # what is yet to come of the opener

    def __copy__(self) -> "GrammarGuide":
        twin = GrammarGuide(self._vocabulary, self._matcher.deep_copy(), self._stretch)
        twin._closers, twin._unopened = copy.copy(self._closers), self._unopened
        return twin

    def allowed(self) -> np.ndarray | None:
        if self._stretch and not self._unopened and not self._closers.held:
            return None if self._stretch.may_end else self._vocabulary.not_ending
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.int32)
        _check(self._matcher)
        return mask

    def accept(self, token: int) -> None:
        if self._stretch and not self._unopened:
            self._pass_over(token)
        else:
            self._matcher.consume_token(token)
            if self._stretch:
                self._open(self._text(token))
        _check(self._matcher)

    def _open(self, text: str) -> None:
        if self._unopened.startswith(text):
            self._unopened = self._unopened.removeprefix(text)
        elif text.startswith(self._unopened):
            self._closers.add(text.removeprefix(self._unopened))
            self._unopened = ""
        else:
            self._stretch = None

    def _pass_over(self, token: int) -> None:
        """The matcher sees only the text that touches a closer, or the start of one."""
        was_near, text = bool(self._closers.held), self._text(token)
        _, rest = self._closers.add(text)
        if was_near or self._closers.held or rest is not None:
            self._matcher.consume_tokens(self._vocabulary.tokenizer.greedy_tokenize(text))
        if rest is not None:
            self._stretch = None

    def _text(self, token: int) -> str:
        """The markers are ASCII, and a token may be part of a character."""
        return re.sub(rb"[\x80-\xff]", b"x", self._vocabulary.pieces[token]).decode()


def compiles(grammar: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar_with_warnings(grammar)[0]


def bitmask(tokens: Collection[int]) -> np.ndarray:
    bits = np.zeros((max(tokens) // 32 + 1) * 32, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        # Without the place in our grammar, and the lines of it that follow.
        cause = re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", matcher.get_error())
        cause = " ".join(re.split(r"\n\s*(?:\d+ \||<non-verbose)", cause)[0].split())
        cause = "nothing satisfies it" if cause.startswith("NoExtension") else cause[:300]
        raise InputError(f"The schema cannot be enforced: {cause}. Simplify it.")
