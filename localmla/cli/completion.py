"""What the shell offers after Tab. It must be quick, and never complain."""

from collections.abc import Callable, Iterable

from localmla.errors import LocalmlaError
from localmla.store.catalogue import catalogue
from localmla.store.home import Slot


def installed_models() -> list[str]:
    try:
        return [each.name for slot in Slot.all() for each in slot.schemes()]
    except (LocalmlaError, OSError):
        return []


def any_model() -> list[str]:
    try:
        return list(dict.fromkeys([*installed_models(), *catalogue()]))
    except LocalmlaError:
        return []


def one_of(words: Iterable[object]) -> Callable[[], list[str]]:
    return lambda: list(map(str, words))
