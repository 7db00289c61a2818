"""Qwen3-Coder: a tag for the function, and in it one for each parameter."""

from localmla.chat.constraints.rules import Rules
from localmla.chat.markups.base import CallSink, read_name
from localmla.chat.markups.pairs import BareMarkup
from localmla.chat.scanner import Reading, Scanner


class Qwen3Coder(BareMarkup):
    signs = ("<tool_call>", "<function=", "<parameter=")
    opener, lead, between = "<tool_call>", "\n", "\n<tool_call>\n"
    after_text, after_thought = ("\n\n", "\n"), "\n"
    key_character, value_end, padding = r"[^<>\n\x00]", "</parameter>", "\n"

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"<function={name}>\n", "</function>\n</tool_call>"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"<parameter={key}>\n", "\n</parameter>\n"

    def key_rule(self, rules: Rules, key: str) -> str:
        return f'{rules.spaced("<parameter=")} {key} ">"'

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect("<function=")
        name = yield from read_name(scan)
        yield from scan.expect(">")
        yield from self.read_pairs(scan, calls, name)

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        found = yield from scan.expect("<parameter=", "</function>", "</tool_call>")
        if found == "</function>":
            yield from scan.accept("</tool_call>")
        if found != "<parameter=":
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect(">")
        return key
