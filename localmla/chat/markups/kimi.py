"""Kimi K2: a call's id holds the tool's name and a number."""

import re

from localmla.chat.markups.base import (
    NAME_CHARACTER,
    CallSink,
    Markup,
    goes_on,
    is_name,
    read_json_call,
)
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner

_CALL_BEGIN, _CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"


class Kimi(Markup):
    opener, end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    signs = (opener,)

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{_CALL_BEGIN}functions.{name}:{number}{_ARGUMENTS}", _CALL_END

    def call_id(self, name: str, in_message: int, in_chat: int) -> str:
        """The first templates number each message's calls themselves, and results must match."""
        return f"functions.{name}:{in_message if 'loop.index0' in self.template else in_chat}"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(_CALL_BEGIN)
        while True:
            yield from scan.accept("functions.")
            name = re.sub(r":\d+$", "", (yield from scan.run(NAME_CHARACTER)))
            if not is_name(name):
                raise BrokenMarkupError
            yield from scan.expect(_ARGUMENTS)
            yield from read_json_call(scan, calls, name, (_CALL_END,))
            if not (yield from goes_on(scan, _CALL_BEGIN, self.end)):
                return
