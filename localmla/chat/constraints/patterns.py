"""A schema's regular expressions: compiled for searching, and written as a grammar's terminal."""

import functools
import math
import re
from typing import Any

import regex
from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"
_MAX_UNROLLED = 2**11  # `regex` compiles `x{n}` to n copies, so nested counts take gigabytes
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{\d{1,18}(?:,\d*)?\}|.", re.DOTALL)


@functools.lru_cache(256)
def compile_pattern(pattern: str) -> Any:
    """None if it is not a regular expression, or too large a one."""
    if _unrolled_size(pattern) > len(pattern) + _MAX_UNROLLED:
        return None
    try:
        # As in ECMAScript, `\d` and `\w` mean ASCII. The flag would also narrow `\p{...}`.
        flags = regex.UNICODE if re.search(r"\\[pPsS]", pattern) else regex.ASCII
        return regex.compile(pattern, flags, cache_pattern=False)
    except (regex.error, RecursionError, ValueError, OverflowError):
        return None


def search_terminal(pattern: str) -> str:
    """For the texts in which the pattern is found. llguidance may still refuse it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(atom)
    terminals = (
        f"{'' if atoms[:1] == ['^'] else ANY_TEXT} /(?:{regex_to_lark(''.join(atoms), 'dw')})/ "
        f"{'' if atoms[-1:] == ['$'] else ANY_TEXT}"
        for atoms in branches
    )
    return f"({' | '.join(terminals)})"


def _unrolled_size(pattern: str) -> float:
    """How many atoms the pattern has once each is written out its least number of times."""
    if re.search(r"\(\?[a-zA-Z0-9-]*x|\(\?#|\d{19}", pattern):  # not ECMAScript, and hides counts
        return math.inf
    groups: list[list[int]] = [[0]]  # for each open group, the size of each thing in it
    for atom in _ATOM.findall(pattern):
        if atom == "(":
            groups.append([0])
        elif atom == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif count := re.match(r"\{(\d+)", atom):
            groups[-1][-1] *= max(1, int(count[1]))
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))
