"""For markups in which a whole reply is a run of blocks, each with a header that names its kind."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from localmla.chat.constraints.rules import Rules
from localmla.chat.constraints.shapes import Object
from localmla.chat.markups.base import Markup
from localmla.chat.scanner import Reading, Scanner, Sink

BlockKind = Literal["reasoning", "text", "call"]


class BlockMarkup(Markup):
    """The tags that are named here must each be one token."""

    block_start: ClassVar[str]  # the prompt ends with the first block's
    body_starts: ClassVar[tuple[str, ...]]  # the last tag of a header
    block_end: ClassVar[str]

    @abstractmethod
    def read_header(self, scan: Scanner, takes_calls: bool) -> Reading[BlockKind]:
        """From after `block_start`. A call's header is read up to where `read` goes on."""

    @abstractmethod
    def text_header_rule(self, rules: Rules, may_call: bool) -> str:
        """For an answer. If the model `may_call`, also for what it says before a call."""

    @abstractmethod
    def call_block_rule(self, rules: Rules, tools: Mapping[str, Sequence[Object]]) -> str:
        """From after `block_start`."""

    def opened(self, prompt: str) -> str:
        return prompt.removesuffix(self.block_start) + self.block_start

    def read_body(self, scan: Scanner, sink: Sink, is_last: bool) -> Reading[bool]:
        """To past the next block's start, if any. An end that other text follows is text."""
        while (yield from scan.through((self.block_end,), sink)):
            if not is_last and (yield from scan.take(self.block_start)):
                return True
            if not (yield from scan.is_over()):
                sink(self.block_end)
        return False
