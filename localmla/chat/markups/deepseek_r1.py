"""DeepSeek R1 and V3: each call's arguments stand in a fenced block."""

from localmla.chat.markups.base import CallSink, Markup, goes_on, read_json_call, read_name
from localmla.chat.markups.deepseek_v31 import BEGIN, CALL_BEGIN, CALL_END, END, SEPARATOR
from localmla.chat.scanner import Reading, Scanner

_FENCE = "```"


class DeepSeekR1(Markup):
    signs = (BEGIN, "```json")
    opener, between, end = BEGIN, "\n", END

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{CALL_BEGIN}function{SEPARATOR}{name}\n{_FENCE}json\n", f"\n{_FENCE}{CALL_END}"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(CALL_BEGIN)
        while True:
            yield from scan.expect("function")
            yield from scan.expect(SEPARATOR)
            name = yield from read_name(scan)
            yield from scan.accept(_FENCE)
            yield from scan.accept("json")
            yield from read_json_call(scan, calls, name, (_FENCE, CALL_END))
            if not (yield from goes_on(scan, CALL_BEGIN, END)):
                return
