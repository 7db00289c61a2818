"""How hard a model is asked to reason. Clients know more levels than any one template does."""

from collections.abc import Sequence

from localmla.errors import InputError
from localmla.spelling import suggestion

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_VARIABLE = "reasoning_effort"  # as templates know it
# Nemotron's have a switch for a lesser effort instead. With each name, the levels that set it.
EFFORT_FLAGS = {"low_effort": ("low",), "medium_effort": ("low", "medium")}
_WITHOUT_REASONING = ("none", "minimal")


def read_effort(effort: str | None) -> str | None:
    """As a user has typed it."""
    if effort is None:
        return None
    if (level := str(effort).strip().lower()) not in EFFORTS:
        raise InputError(
            f"The reasoning effort is {effort!r}. {suggestion(level, EFFORTS)}"
            f"Choose one of {', '.join(EFFORTS)}."
        )
    return level


def reasons_at(effort: str | None) -> bool | None:
    """For a template that has only a switch."""
    return None if effort is None else effort not in _WITHOUT_REASONING


def nearest_effort(wanted: str, known: Sequence[str]) -> str:
    """The higher of two that are as near."""
    place = EFFORTS.index(wanted)
    return min(reversed(known), key=lambda level: abs(EFFORTS.index(level) - place))
