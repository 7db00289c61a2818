"""One block holds an `invoke` tag for each call, and that a `parameter` tag for each pair."""

from localmla.chat.markups.base import CallSink, goes_on, read_name
from localmla.chat.markups.pairs import BareMarkup
from localmla.chat.scanner import Reading, Scanner

NAME_END = '">'


class InvokeMarkup(BareMarkup):
    invoke: str  # up to the name
    invoke_end: str
    parameter: str  # up to the key
    key_end: str
    lead, key_character = "\n", r'[^"<>\n\x00]'

    def frame(self, name: str, number: str) -> tuple[str, str]:
        return f"{self.invoke}{name}{NAME_END}\n", f"{self.invoke_end}\n"

    def pair_frame(self, key: str) -> tuple[str, str]:
        return f"{self.parameter}{key}{self.key_end}", f"{self.value_end}\n"

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from scan.expect(self.invoke)
        while True:
            name = yield from read_name(scan)
            yield from scan.expect(NAME_END)
            yield from self.read_pairs(scan, calls, name)
            if not (yield from goes_on(scan, self.invoke, self.end)):
                return

    def read_key(self, scan: Scanner) -> Reading[str | None]:
        if (yield from scan.expect(self.parameter, self.invoke_end)) != self.parameter:
            return None
        key = yield from scan.run(self.key_character)
        yield from scan.expect(self.key_end)
        return key
