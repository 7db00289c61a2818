"""DeepSeek V3.1: a name, a separator and JSON."""

from localmla.chat.markups.base import CallSink, Markup, goes_on, read_json_call, read_name
from localmla.chat.scanner import Reading, Scanner

BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, END = (
    "<\N{FULLWIDTH VERTICAL LINE}{}\N{FULLWIDTH VERTICAL LINE}>".format(
        f"tool {words}".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    )
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


class DeepSeekV31(Markup):
    signs = (BEGIN,)
    opener, end = BEGIN, END

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return CALL_BEGIN + name + SEPARATOR, CALL_END

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(CALL_BEGIN)
        while True:
            name = yield from read_name(scan)
            yield from scan.expect(SEPARATOR)
            yield from read_json_call(scan, calls, name, (CALL_END,))
            if not (yield from goes_on(scan, CALL_BEGIN, END)):
                return
