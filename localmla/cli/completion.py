"""What the shell offers after Tab. It must be quick, and never complain."""

import contextlib
import shlex
from collections.abc import Callable, Iterable

from localmla.errors import LocalmlaError
from localmla.store.catalogue import catalogue
from localmla.store.home import Slot
from localmla.store.names import offered_models

_ZSH_FIRST_TAB = "if [[ $funcstack[1] == _localmla ]]; then _localmla_completion; fi\n"


def installed_models() -> list[str]:
    try:
        return [each.name for slot in Slot.all() for each in slot.schemes()]
    except (LocalmlaError, OSError):
        return []


def models_at_hand() -> list[str]:
    """Also those that other apps hold, if the shell would take their names as plain words."""
    try:
        usable = [name for name in offered_models() if shlex.quote(name) == name]
    except (LocalmlaError, OSError):
        usable = []
    return [*installed_models(), *usable]


def any_model() -> list[str]:
    try:
        return list(dict.fromkeys([*models_at_hand(), *catalogue()]))
    except LocalmlaError:
        return []


def one_of(words: Iterable[object]) -> Callable[[], list[str]]:
    return lambda: list(map(str, words))


def mend_zsh_script() -> None:
    """zsh loads Typer's script at the first Tab, which it spends on defining a function."""
    with contextlib.suppress(ImportError, KeyError):  # private, and it has no public way
        from typer._completion_shared import _completion_scripts as scripts

        scripts["zsh"] = scripts["zsh"].removesuffix(_ZSH_FIRST_TAB) + _ZSH_FIRST_TAB
