"""GLM: a name, and then tags for each key and each value."""

from localmla.chat.markups.base import CallSink, read_name
from localmla.chat.markups.pairs import BareMarkup
from localmla.chat.scanner import Reading, Scanner


class Glm(BareMarkup):
    signs = ("<tool_call>", "<arg_key>")
    opener = between = "<tool_call>"
    key_character, value_ends = r"[^<\n\0]", ("</arg_value>",)

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return name, "</tool_call>"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"<arg_key>{key}</arg_key><arg_value>", "</arg_value>"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from self.read_pairs(scan, calls, (yield from read_name(scan)))

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        if (yield from scan.expect("<arg_key>", "</tool_call>")) == "</tool_call>":
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect("</arg_key>")
        yield from scan.expect("<arg_value>")
        return key
