"""GLM: a name, and then tags for each key and each value."""

import re

from localmla.chat.constraints.rules import Rules
from localmla.chat.markups.base import CallSink, read_name
from localmla.chat.markups.pairs import BareMarkup
from localmla.chat.scanner import Reading, Scanner


class Glm(BareMarkup):
    signs = ("<tool_call>", "<arg_key>")
    opener = "<tool_call>"
    key_character, value_end = r"[^<\n\x00]", "</arg_value>"

    def __init__(self, template: str) -> None:
        super().__init__(template)
        # GLM-4.5 and 4.6 start a line for each tag. From 4.7 on, nothing stands between them.
        self._gap = "\n" if re.search(r"</arg_key>(\n|\\n)", template) else ""
        self.between = self._gap + self.opener
        self.after_text = (self._gap,) if self._gap else ()

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return name + self._gap, "</tool_call>"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"<arg_key>{key}</arg_key>{self._gap}<arg_value>", self.value_end + self._gap

    def key_rule(self, rules: Rules, key: str) -> str:
        closer = rules.literal("</arg_key>")
        return f"{rules.spaced('<arg_key>')} {key} {closer} {rules.spaced('<arg_value>')}"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from self.read_pairs(scan, calls, (yield from read_name(scan)))

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        if (yield from scan.expect("<arg_key>", "</tool_call>")) == "</tool_call>":
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect("</arg_key>")
        yield from scan.expect("<arg_value>")
        return key
