"""DSML, of DeepSeek V3.2 and V4: tags as MiniMax's, and each value says whether it is a string."""

from collections.abc import Sequence
from typing import Any

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import GAP, Rules, any_of
from localmla.chat.constraints.shapes import Shape, Shaped, String
from localmla.chat.markups.base import CallSink
from localmla.chat.markups.invokes import InvokeMarkup
from localmla.chat.markups.pairs import bare_rule, is_string, quoted
from localmla.chat.scanner import Reading, Scanner
from localmla.chat.schemas import parse_json

MARK = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # one token
_STRING, _JSON = 'true">', 'false">'


class Dsml(InvokeMarkup):
    signs, after_text = (MARK,), ("\n\n",)
    invoke, invoke_end = f'<{MARK}invoke name="', f"</{MARK}invoke>"
    parameter, key_end, value_end = f'<{MARK}parameter name="', '" string="', f"</{MARK}parameter>"
    writes_python = False

    def __init__(self, template: str) -> None:
        super().__init__(template)
        block = "function_calls>" if "function_calls>" in template else "tool_calls>"  # V3.2, V4
        self.opener, self.end = f"<{MARK}{block}", f"</{MARK}{block}"

    def write_value(self, value: Any) -> str:
        return (_STRING if isinstance(value, str) else _JSON) + super().write_value(value)

    def key_rule(self, rules: Rules, key: str) -> str:
        return f"{rules.spaced(self.parameter)} {key} {rules.literal(self.key_end)}"

    def pair_rule(self, values: JsonRules, key: str, shapes: Sequence[Shape]) -> str:
        rules, end, choices = values.rules, self.value_end, []
        if any(isinstance(shape, String) and shape == String() for shape in shapes):
            choices.append(f"{rules.literal(_STRING)} {rules.text_before(end)}")
        elif texts := [bare_rule(shape) for shape in shapes if is_string(shape)]:
            choices.append(f"{rules.literal(_STRING)} {rules.text_before(end, any_of(*texts))}")
        if rest := [shape for shape in shapes if not is_string(shape)]:
            choices.append(f"{rules.literal(_JSON)} {GAP} {values.rule(rest)} {rules.spaced(end)}")
        return f"{self.key_rule(rules, key)} {rules.rule(*choices)}"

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
