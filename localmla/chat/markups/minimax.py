"""MiniMax-M2: one block holds a tag for each call, and that a tag for each parameter."""

from localmla.chat.constraints.rules import Rules, spelled
from localmla.chat.markups.base import CallSink, goes_on, read_name
from localmla.chat.markups.pairs import BareMarkup
from localmla.chat.scanner import Reading, Scanner

_INVOKE, _PARAMETER, _NAME_END = '<invoke name="', '<parameter name="', '">'


class MiniMax(BareMarkup):
    opener, lead, end = "<minimax:tool_call>", "\n", "</minimax:tool_call>"
    signs = (opener, _INVOKE)
    after_text, after_thought = ("\n",), "\n"
    key_character, value_end = r'[^"<>\n\x00]', "</parameter>"

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{_INVOKE}{name}{_NAME_END}\n", "</invoke>\n"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"{_PARAMETER}{key}{_NAME_END}", f"{self.value_end}\n"

    def key_rule(self, rules: Rules, key: str) -> str:
        return f"{rules.spaced(_PARAMETER)} {key} {spelled(_NAME_END)}"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(_INVOKE)
        while True:
            name = yield from read_name(scan)
            yield from scan.expect(_NAME_END)
            yield from self.read_pairs(scan, calls, name)
            if not (yield from goes_on(scan, _INVOKE, self.end)):
                return

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        if (yield from scan.expect(_PARAMETER, "</invoke>")) != _PARAMETER:
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect(_NAME_END)
        return key
