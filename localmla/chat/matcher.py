"""Grammar matchers: each follows one reply, and says which tokens may come next.

llguidance follows the parts that a grammar holds. Reasoning, and the text around calls, are free:
they are only searched for the marker that ends them, which needs no mask.
"""

import bisect
import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Self

import llguidance
import numpy as np

from localmla.chat.constraints.rules import UnenforceableError
from localmla.chat.encoder import Encoder
from localmla.chat.markups.blocks import BlockMarkup
from localmla.chat.reply import Finder
from localmla.errors import InputError, ModelError

_CACHED_GRAMMARS = 8  # an agent sends the same tools with every request
# An object takes an item for each property that may come next, and one for each that has come.
_LIMITS = {"max_items_in_row": 2**14, "step_max_items": 2**20, "step_lexer_fuel": 2**21}


class Vocabulary:
    """A tokenizer of either kind, as llguidance takes it."""

    def __init__(self, encoder: Encoder, size: int, end_tokens: Collection[int]) -> None:
        if not (ends := sorted(token for token in end_tokens if 0 <= token < size)):
            raise ModelError("This model names no token that ends a reply. Set its eos_token_id.")
        self.ends = ends
        pieces = [encoder.tokenizer.piece(token) for token in range(size)]
        special = {token for token in (*encoder.controls.values(), *ends) if token < size}
        wrapper = llguidance.TokenizerWrapper(
            _Callable(
                tokens=pieces,
                eos_token_id=ends[0],
                bos_token_id=None,
                special_token_ids=sorted(special),
                spell=encoder.spell,
            )
        )
        self.tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends)
        self._pieces = pieces
        self._sorted = np.array(sorted(range(size), key=pieces.__getitem__), np.int32)
        self._everything = bitmask(range(size))
        self.compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def text(self, token: int) -> str:
        """A character for each byte, since a token may be only part of a character."""
        return self._pieces[token].decode("latin-1")

    def starting_with(self, text: str) -> Iterator[int]:
        prefix = text.encode("latin-1")
        start = bisect.bisect_left(self._sorted, prefix, key=self._pieces.__getitem__)
        for token in self._sorted[start:]:
            if not self._pieces[token].startswith(prefix):
                return
            yield int(token)

    def all_but(self, tokens: Collection[int]) -> np.ndarray | None:
        if not tokens:
            return None
        mask, banned = self._everything.copy(), bitmask(tokens)
        mask[: len(banned)] &= ~banned
        return mask

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(**_LIMITS, verbose_errors=False)  # type: ignore[arg-type]
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            # Without the place in our grammar, and the lines of it that follow.
            cause = re.sub(r"^at \S+: ", "", matcher.get_error()).partition("\n")[0]
            raise UnenforceableError(cause[:300])
        return matcher


class _Callable(SimpleNamespace):
    """llguidance reads a tokenizer's attributes, and calls it to encode."""

    def __call__(self, data: bytes) -> list[int]:
        return list(self.spell(data.decode()))


class LarkMatcher:
    """Holds a reply to a grammar from here on.

    If llguidance meets one of its limits midway, the rest of the reply is free. That may well still
    be valid, and `ReplyParser.check` finds out.
    """

    def __init__(self, vocabulary: Vocabulary, compiled: llguidance.LLMatcher) -> None:
        self._vocabulary, self._matcher = vocabulary, compiled.deep_copy()

    def __copy__(self) -> Self:
        return type(self)(self._vocabulary, self._matcher)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_error() or self._matcher.is_accepting()

    def allowed(self) -> np.ndarray | None:
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.int32)
        return None if self._matcher.is_error() else mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def admits_text(self, text: str) -> bool:
        tokens = self._tokens(text)
        return text.isascii() and self._matcher.validate_tokens(tokens) == len(tokens)

    def accept_text(self, text: str) -> None:
        self._matcher.consume_tokens(self._tokens(text))

    def _tokens(self, text: str) -> list[int]:
        return self._vocabulary.tokenizer.greedy_tokenize(text)


class StrictMatcher(LarkMatcher):
    """For a request's own grammar. No later check would find a lapse, so one ends the reply."""

    def allowed(self) -> np.ndarray | None:
        if (mask := super().allowed()) is None:
            error = InputError(
                "The regex or grammar cannot be followed any further: it is too complex, or has "
                "led to where no text fits. Correct or simplify it."
            )
            error.reason = "its regex or grammar could not be followed"
            raise error
        return mask


class CallMatcher:
    """Any text, in which each call that begins is held to a grammar for what follows its opener."""

    def __init__(
        self, vocabulary: Vocabulary, compiled: llguidance.LLMatcher, openers: Sequence[str]
    ) -> None:
        self._vocabulary, self._compiled = vocabulary, compiled
        self._openers = Finder([*map(_bytewise, openers)])
        self._is_quoted = False  # whether a backtick leads: the model only speaks of the opener
        self._call: LarkMatcher | None = None

    def __copy__(self) -> Self:
        other = type(self)(self._vocabulary, self._compiled, ())
        other._openers, other._call = copy.copy(self._openers), copy.copy(self._call)
        other._is_quoted = self._is_quoted
        return other

    def allowed(self) -> np.ndarray | None:
        if self._call:
            return self._call.allowed()
        crossings = [] if self._is_quoted else [*_crossings(self._vocabulary, self._openers)]
        if not crossings:
            return None
        return self._vocabulary.all_but(_refused(crossings, self._new_call().admits_text))

    def accept(self, token: int) -> None:
        if self._call:
            self._call.accept(token)
            if not self._call.is_complete:
                return
            self._call = None  # the token that ends a call may also begin the next opener
        self.accept_text(self._vocabulary.text(token))

    def admits_text(self, text: str) -> bool:
        return True

    def accept_text(self, text: str) -> None:
        before, after = self._openers.add(text)
        self._is_quoted = before.endswith("`") if before else self._is_quoted
        if after is None:
            return
        if self._is_quoted:
            self._is_quoted = False
            self.accept_text(after)
        else:
            self._call = self._new_call()
            self._call.accept_text(after)

    def _new_call(self) -> LarkMatcher:
        return LarkMatcher(self._vocabulary, self._compiled)


class ReasoningMatcher:
    """Leaves the reasoning that a reply opens with free, and hands what follows to `answer`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        thought: tuple[str, str],
        head: LarkMatcher | CallMatcher | None,
        answer: LarkMatcher | CallMatcher,
    ) -> None:
        """`head` follows a reply until that has opened its reasoning. None if the prompt did."""
        self._vocabulary, self._thought, self._answer = vocabulary, thought, answer
        self._current = head  # None during the reasoning
        self._start: str | None = "" if head else None  # the text so far, while it may be an opener
        self._closer = Finder([_bytewise(thought[1])])

    def __copy__(self) -> Self:
        # `answer` is shared: it is never advanced, only copied.
        other = type(self)(self._vocabulary, self._thought, copy.copy(self._current), self._answer)
        other._start, other._closer = self._start, copy.copy(self._closer)
        return other

    def allowed(self) -> np.ndarray | None:
        if self._current:
            return self._current.allowed()
        banned = _refused(_crossings(self._vocabulary, self._closer), self._answer.admits_text)
        is_answer_due = isinstance(self._answer, LarkMatcher)
        return self._vocabulary.all_but(banned + self._vocabulary.ends * is_answer_due)

    def accept(self, token: int) -> None:
        text, opener = self._vocabulary.text(token), _bytewise(self._thought[0])
        if self._current is None:
            self._reason(text)
        elif self._start is None:
            self._current.accept(token)
        elif (start := (self._start + text).lstrip()).startswith(opener):
            self._current = self._start = None
            self._reason(start.removeprefix(opener))
        else:
            self._start = start if opener.startswith(start) else None
            self._current.accept(token)

    def _reason(self, text: str) -> None:
        if (after := self._closer.add(text)[1]) is not None:
            self._current = copy.copy(self._answer)
            self._current.accept_text(after)


class BlockMatcher:
    """Holds each block of a reply to a grammar.

    Where that ends with the block's header, as it does for reasoning and text, the body is free.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        markup: BlockMarkup,
        first: LarkMatcher | None,
        later: LarkMatcher,
        is_answer_due: bool,
    ) -> None:
        """`first` is None if the prompt ends inside a body."""
        self._vocabulary, self._markup, self._later = vocabulary, markup, later
        self._current, self._is_answer_due = first, is_answer_due

    def __copy__(self) -> Self:
        # `later` is shared: it is never advanced, only copied.
        current = copy.copy(self._current)
        return type(self)(self._vocabulary, self._markup, current, self._later, self._is_answer_due)

    def allowed(self) -> np.ndarray | None:
        if self._current:
            return self._current.allowed()
        return self._vocabulary.all_but(self._vocabulary.ends * self._is_answer_due)

    def accept(self, token: int) -> None:
        text = self._vocabulary.text(token)
        if self._current:
            self._current.accept(token)
            if text in self._markup.body_starts and self._current.is_complete:
                self._current = None
        elif text == self._markup.block_end:
            self._current = copy.copy(self._later)


def bitmask(tokens: Collection[int]) -> np.ndarray:
    bits = np.zeros((max(tokens) // 32 + 1) * 32, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _bytewise(text: str) -> str:
    return text.encode().decode("latin-1")


def _crossings(vocabulary: Vocabulary, finder: Finder) -> Iterator[tuple[int, str]]:
    """Each token that would finish a begun marker and go on, with the text that it adds."""
    for marker in finder.markers:
        if finder.held and marker.startswith(finder.held):
            missing = marker.removeprefix(finder.held)
            for token in vocabulary.starting_with(missing):
                if after := vocabulary.text(token).removeprefix(missing):
                    yield token, after


def _refused(crossings: Iterable[tuple[int, str]], admits: Callable[[str], bool]) -> list[int]:
    return [token for token, after in crossings if not admits(after)]
