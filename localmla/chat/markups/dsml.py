"""DSML, of DeepSeek V3.2 and V4: tags as MiniMax's, and each value says whether it is a string."""

from collections.abc import Sequence
from typing import Any

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import GAP, Rules, any_of
from localmla.chat.constraints.shapes import Shape, Shaped, String
from localmla.chat.markups.base import CallSink, goes_on, read_name
from localmla.chat.markups.pairs import BareMarkup, bare_rule, is_string, quoted
from localmla.chat.scanner import Reading, Scanner
from localmla.chat.schemas import parse_json

MARK = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # one token
_INVOKE, _INVOKE_END, _NAME_END = f'<{MARK}invoke name="', f"</{MARK}invoke>", '">'
_PARAMETER, _KEY_END = f'<{MARK}parameter name="', '" string="'
_STRING, _JSON = 'true">', 'false">'


class Dsml(BareMarkup):
    signs = (MARK,)
    lead, after_text = "\n", ("\n\n",)
    key_character, value_end = r'[^"<>\n\x00]', f"</{MARK}parameter>"
    writes_python = False

    def __init__(self, template: str) -> None:
        super().__init__(template)
        block = "function_calls>" if "function_calls>" in template else "tool_calls>"  # V3.2, V4
        self.opener, self.end = f"<{MARK}{block}", f"</{MARK}{block}"

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{_INVOKE}{name}{_NAME_END}\n", f"{_INVOKE_END}\n"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"{_PARAMETER}{key}{_KEY_END}", f"{self.value_end}\n"

    def write_value(self, value: Any) -> str:
        return (_STRING if isinstance(value, str) else _JSON) + super().write_value(value)

    def key_rule(self, rules: Rules, key: str) -> str:
        return f"{rules.spaced(_PARAMETER)} {key} {rules.literal(_KEY_END)}"

    def pair_rule(self, values: JsonRules, key: str, shapes: Sequence[Shape]) -> str:
        rules, end, choices = values.rules, self.value_end, []
        if any(isinstance(shape, String) and shape == String() for shape in shapes):
            choices.append(f"{rules.literal(_STRING)} {rules.text_before(end)}")
        elif texts := [bare_rule(shape) for shape in shapes if is_string(shape)]:
            choices.append(f"{rules.literal(_STRING)} {rules.text_before(end, any_of(*texts))}")
        if rest := [shape for shape in shapes if not is_string(shape)]:
            choices.append(f"{rules.literal(_JSON)} {GAP} {values.rule(rest)} {rules.spaced(end)}")
        return f"{self.key_rule(rules, key)} {rules.rule(*choices)}"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(_INVOKE)
        while True:
            name = yield from read_name(scan)
            yield from scan.expect(_NAME_END)
            yield from self.read_pairs(scan, calls, name)
            if not (yield from goes_on(scan, _INVOKE, self.end)):
                return

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        if (yield from scan.expect(_PARAMETER, _INVOKE_END)) != _PARAMETER:
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect(_KEY_END)
        return key

    def read_value(
        self, scan: Scanner, calls: CallSink, parameters: Shaped, key: str
    ) -> Reading[bool]:
        if (yield from scan.accept(_STRING, _JSON)) != _JSON:
            return (yield from self.read_string(scan, calls))
        parts: list[str] = []
        end = yield from scan.through((self.value_end,), parts.append)
        try:
            parse_json(text := "".join(parts))
            calls.add_arguments(text.strip())
        except ValueError:
            calls.add_arguments(quoted(text))
        return end is not None
