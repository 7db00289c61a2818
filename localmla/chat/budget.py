"""Ends a model's reasoning after a number of tokens, by making it write the closing tag."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from localmla.chat.matcher import bitmask
from localmla.engine.request import GrammarMatcher

_LONGEST_CHARACTER_BYTES = 4


@dataclass
class ReasoningBudget:
    """A constraint around the reply's grammar, if it has one, which sees every token too."""

    grammar: GrammarMatcher | None
    piece: Callable[[int], bytes]  # a token's bytes
    opener: bytes  # what is yet to come of it; empty once the reply is inside its reasoning
    closer: bytes
    closer_tokens: Sequence[int]  # those yet to be forced
    tokens_left: int
    tail: bytes = b""  # the end of the reasoning so far
    is_over: bool = False  # whether the reasoning has ended, or the reply began without any

    def __copy__(self) -> "ReasoningBudget":
        return replace(self, grammar=copy.copy(self.grammar))

    def allowed(self) -> Any:
        if self._must_close():
            return bitmask(self.closer_tokens[:1])
        return self.grammar.allowed() if self.grammar else None

    def accept(self, token: int) -> None:
        if self.grammar:
            self.grammar.accept(token)
        if self.is_over:
            return
        if self.opener:
            self._open(self.piece(token).lstrip())
            return
        if self._must_close():
            self.closer_tokens = self.closer_tokens[1:]
        self.tokens_left -= 1
        self.tail = self.tail[-len(self.closer) :] + self.piece(token)
        self.is_over = self.closer in self.tail or not self.closer_tokens

    def _open(self, piece: bytes) -> None:
        self.is_over = not (self.opener.startswith(piece) or piece.startswith(self.opener))
        self.opener = self.opener[len(piece) :]

    def _must_close(self) -> bool:
        """A character that the budget would cut in two may be finished first."""
        if self.is_over or self.opener or self.tokens_left > 0:
            return False
        is_cut = self.tail.decode(errors="replace").endswith("\ufffd")
        return not is_cut or self.tokens_left <= 1 - _LONGEST_CHARACTER_BYTES
