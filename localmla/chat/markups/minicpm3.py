"""MiniCPM3: Python calls in a fenced block. Their values are parsed, and nothing is run."""

import json
from collections.abc import Sequence

from localmla.chat.constraints.json_rules import JsonRules
from localmla.chat.constraints.rules import GAP, Rules
from localmla.chat.constraints.shapes import Shape
from localmla.chat.markups.base import CallSink, read_name
from localmla.chat.markups.pairs import PairMarkup, literal_json
from localmla.chat.scanner import BrokenMarkupError, Reading, Scanner

_FENCE, _CLOSER = "```", "<|tool_call_end|>"
_QUOTES = ('"', "'", '"""', "'''")


class MiniCpm3(PairMarkup):
    opener, lead, end = "<|tool_call_start|>", f"\n{_FENCE}python\n", f"{_FENCE}\n{_CLOSER}"
    signs = (opener, "```python")
    thought = ("<|thought_start|>", "<|thought_end|>")
    key_character, between_pairs = r"""[^\s\x00-\x1f=,()"'`<]""", ","

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{name}(", ")\n"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"{key}=", ""

    def lead_rule(self, rules: Rules) -> str:
        return f"{GAP} {rules.literal(self.lead.lstrip())}"  # the line must end before a name

    def pair_rule(self, values: JsonRules, key: str, shapes: Sequence[Shape]) -> str:
        return f'{GAP} {key} {GAP} "=" {GAP} {values.rule(shapes)}'

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.accept(_FENCE)
        yield from scan.take("python\n")
        while True:
            # A call is passed on whole: until it closes, it may turn out to be other code.
            name = yield from read_name(scan)
            arguments = yield from self._read_arguments(scan)
            calls.start_call(name)
            calls.add_arguments(arguments)
            scan.settle()
            calls.end_call()
            if end := (yield from scan.accept(_FENCE, _CLOSER)):
                if end == _FENCE:
                    yield from scan.accept(_CLOSER)
                scan.settle()
                return

    def _read_arguments(self, scan: Scanner) -> Reading[str]:
        yield from scan.expect("(")
        pairs = []
        while not (yield from scan.accept(")")):
            if not (key := (yield from scan.run(self.key_character))):
                raise BrokenMarkupError
            yield from scan.expect("=")
            parts: list[str] = []
            yield from scan.value(parts.append, (_CLOSER,), _QUOTES)
            try:
                value = literal_json("".join(parts))
            except ValueError:
                raise BrokenMarkupError from None
            pairs.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
            yield from scan.accept(",")
        return f"{{{', '.join(pairs)}}}"
