"""Cuts Markdown, as it arrives, into blocks that can be drawn apart.

A closed block never changes and an open one is never large, so a frame costs the same however long
the reply has grown.
"""

import copy
import re
import textwrap
from dataclasses import dataclass

LONGEST_LINE = 2000
LONGEST_BLOCK = 3000  # characters, beyond which the next line starts a new one
_LONG_CODE = 800  # from here on, code is cut at a spot where a lexer can start afresh
_FENCE = re.compile(r"(\s*(?:[-*+] +|\d{1,9}[.)] +)?)(`{3,}(?=[^`]*$)|~{3,})\s*([^\s`]*)")
_ITEM = re.compile(r"(?:[-*+]|\d{1,9}[.)]) ")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[ |:-]+$")


@dataclass(frozen=True, slots=True)
class Prose:
    text: str
    gap: bool  # whether a blank line goes before it


@dataclass(frozen=True, slots=True)
class Code:
    text: str
    gap: bool
    language: str
    number: int  # of its fence, from 1
    is_first: bool  # of the blocks in that fence


Block = Prose | Code


class Splitter:
    def __init__(self) -> None:
        self.length = 0  # of all that was added
        self._closed: list[Block] = []
        self._open = ""  # whole lines
        self._rest = ""  # the line that is still arriving
        self._gap = self._mid_line = self._is_first = False
        self._fence, self._indent, self._language, self._fences = "", 0, "", 0

    def add(self, text: str) -> None:
        self.length += len(text)
        text, start = self._rest + text, 0
        while True:
            limit = start + LONGEST_LINE
            if not (end := text.find("\n", start, limit) + 1):
                if len(text) < limit:
                    break
                end = text.rfind(". ", start, limit) + 2
                end = end if end > start + 1 else text.rfind(" ", start, limit) + 1 or limit
            self._take(text[start:end])
            start = end
        self._rest = text[start:]

    def blocks(self) -> list[Block]:
        """As if the text ended here."""
        ended = copy.copy(self)
        ended._closed = list(self._closed)
        rest = self._rest.strip()
        is_half_a_fence = self._fence.startswith(rest) if self._fence else _FENCE.fullmatch(rest)
        if rest and not is_half_a_fence:
            ended._take(self._rest + "\n")
        ended._close()
        return ended._closed

    def code(self, number: int) -> str | None:
        found = [b.text for b in self.blocks() if isinstance(b, Code) and b.number == number]
        return "".join(found).removesuffix("\n") if found else None

    def _take(self, line: str) -> None:
        if self._mid_line:
            self._open = line
        elif self._fence:
            self._take_code(line)
        else:
            self._take_prose(line)
        self._mid_line = not line.endswith("\n")
        if self._mid_line:
            self._close()

    def _take_code(self, line: str) -> None:
        bare, size = line.strip(), len(self._open)
        indent = len(line) - len(line.lstrip(" "))
        if bare.startswith(self._fence) and len(set(bare)) == 1 and indent < self._indent + 4:
            self._close()
            self._fence, self._gap = "", True
            return
        line = line[min(indent, self._indent) :]
        at_top_level = self._open.endswith("\n\n") and bool(line[:1].strip())
        if size > LONGEST_BLOCK or (size > _LONG_CODE and at_top_level and self._outside_string):
            self._close()
        self._open += line

    @property
    def _outside_string(self) -> bool:
        return self._open.count('"""') % 2 == 0

    def _take_prose(self, line: str) -> None:
        if fence := _FENCE.match(line):
            self._close()
            self._indent, self._fence, self._language = len(fence[1]), fence[2], fence[3]
            self._gap = self._is_first = True
            self._fences += 1
            return
        if not (self._open or line.strip()):
            self._gap = True
            return
        if (self._open.endswith("\n\n") and not line[0].isspace()) or _ITEM.match(line):
            self._close()
        elif len(self._open) > LONGEST_BLOCK and line.strip():
            head = self._open.split("\n", 2)[:2]
            self._close()
            if _TABLE_RULE.match(head[1]) and "|" in line and len(head[0]) < LONGEST_LINE // 2:
                self._open, self._gap = "\n".join([*head, ""]), True
        if line.strip() or not self._open.endswith("\n\n"):
            self._open += line if line.strip() else "\n"

    def _close(self) -> None:
        text, gap = self._open, self._gap and bool(self._closed)
        if self._fence and (text or self._is_first):
            self._closed.append(Code(text, gap, self._language, self._fences, self._is_first))
            self._gap = self._is_first = False
        elif text:
            # What follows a fence within a list is indented, but it is not code.
            self._closed.append(Prose(textwrap.dedent(text) if self._indent else text, gap))
            self._gap, self._indent = text.endswith("\n\n"), 0
        self._open = ""
