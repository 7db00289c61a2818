"""Refuses the user's last message if the model cannot read all of it."""

from collections.abc import Sequence
from itertools import dropwhile

from localmla.server.apis.history.entries import Entry
from localmla.server.apis.history.parts import Unreadable, as_object
from localmla.server.errors import ApiError

_REMEMBERED_REFUSALS = 1024


class NewTurnCheck:
    """A refused message stays in a client's history, and the next one must get through.

    Anthropic's clients join the two into one message. So each refused part is remembered, as a
    hash, with the number of parts that followed it. When more follow it, the user has gone on.
    """

    def __init__(self) -> None:
        self._parts_after: dict[int, int] = {}

    def __call__(self, entries: Sequence[Entry]) -> None:
        refusal = None
        parts = turn.parts if (turn := _new_turn(entries)) else ()
        for parts_after, part in enumerate(reversed(parts)):
            if not isinstance(part, Unreadable):
                continue
            key = _fingerprint(part)
            if parts_after <= self._parts_after.get(key, parts_after):
                self._parts_after[key], refusal = parts_after, part
        for key in list(self._parts_after)[:-_REMEMBERED_REFUSALS]:
            del self._parts_after[key]
        if refusal:
            reason = "the model cannot read a part of its last message, such as an image"
            raise ApiError(400, refusal.place + refusal.problem, param=refusal.place, reason=reason)


def _new_turn(entries: Sequence[Entry]) -> Entry | None:
    """None amid a tool's work: clients hand over a tool's image as if the user had sent it."""
    spoken = [entry for entry in entries if entry.role != "system"] or entries
    if spoken and spoken[-1].role == "assistant" and not spoken[-1].calls:  # a reply's start
        spoken = spoken[:-1]
    if not spoken or spoken[-1].role in ("assistant", "tool"):
        return None
    before_user = dropwhile(lambda e: e.role == "user" and not e.results, reversed(spoken))
    previous = next(before_user, None)
    return None if previous and previous.results else spoken[-1]


def _fingerprint(part: Unreadable) -> int:
    """Clients move `cache_control` to the newest part."""
    fields = [item for item in as_object(part.given).items() if item[0] != "cache_control"]
    return hash((part.place, part.text, repr(fields)))
