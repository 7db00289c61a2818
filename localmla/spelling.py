"""Words as people type them: in any letter case, and sometimes wrongly."""

import difflib
from collections.abc import Collection, Iterable

from localmla.errors import InputError

_OTHER_NAMES = {"gpu": "cuda", "int8": "w8a8"}  # whose nearest match would be the wrong one


def nearest(word: str, known: Iterable[str], least_likeness: float = 0.6) -> str:
    """The known word that is most like this one, or nothing."""
    spelt = {name.lower(): name for name in known}
    word = word[:200].lower()
    if _OTHER_NAMES.get(word) in spelt:
        word = _OTHER_NAMES[word]
    near = difflib.get_close_matches(word, spelt, 1, least_likeness)
    return spelt[near[0]] if near else ""


def suggestion(word: str, known: Iterable[str], least_likeness: float = 0.6) -> str:
    """A sentence with the nearest match and a space after it, or nothing."""
    near = nearest(word, known, least_likeness)
    return f"Did you mean {near}? " if near else ""


def choose(word: str, choices: Collection[str], what: str) -> str:
    """`word` in lower case, if it is one of the choices."""
    if (chosen := word.strip().lower()) in choices:
        return chosen
    raise InputError(
        f"{what} {word[:100]!r} is not known. {suggestion(chosen, choices)}Choose from "
        f"{', '.join(choices)}."
    )
