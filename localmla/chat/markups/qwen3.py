"""Qwen3: each call is a JSON object between tags of its own."""

from localmla.chat.markups.base import CallSink
from localmla.chat.markups.objects import ObjectMarkup, read_object
from localmla.chat.scanner import Reading, Scanner

_CLOSER = "</tool_call>"


class Qwen3(ObjectMarkup):
    signs = ("<tool_call>", _CLOSER, "arguments")
    opener, lead, between, end = "<tool_call>", "\n", f"\n{_CLOSER}\n<tool_call>\n", f"\n{_CLOSER}"
    after_text = ("\n",)

    def read(self, scan: Scanner, calls: CallSink) -> Reading[None]:
        yield from read_object(scan, calls, (_CLOSER,))
        yield from scan.accept(_CLOSER)
        scan.settle()
