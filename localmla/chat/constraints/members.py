"""A rule for the members of an object, a call or a set: in any order, and each at most once.

Listing the orders would take factorial space. llguidance's rules can carry a 64-bit parameter
instead, which here records what has been written.
"""

from collections.abc import Sequence
from typing import NamedTuple

from localmla.chat.constraints.rules import Rules

_COUNT = "[0:10]"  # how many members have been written that are not required
_NEXT = "[10:20]"  # how many of the required members that keep their order
_FIRST_FLAG, MAX_TRACKED = 20, 44  # the other bits each mark one member as written
MAX_COUNT = 2**10 - 1
# With no limit, a model that does not think of a required member would invent others forever.
_MAX_EARLY = 8


class Members(NamedTuple):
    """Each is given as an expression. There must be a way to satisfy them."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    others: Sequence[str] = ()  # may come any number of times
    early_others: Sequence[str] = ()  # take their place while a required member is missing
    keeps_order: bool = False  # of the required ones
    least: int = 0
    most: int | None = None


def members_rule(rules: Rules, members: Members, separator: str, closer: str) -> str:
    """From before the first member to after the closer."""
    first, member, counted, after = (rules.reserve() for _ in range(4))
    # Once the flags run out, required members keep their order, and optional ones may repeat.
    flagged = [] if members.keeps_order else members.required[:MAX_TRACKED]
    ordered = members.required[len(flagged) :]
    tracked = members.optional[: MAX_TRACKED - len(flagged)]
    untracked = members.optional[len(tracked) :]

    least = min(max(0, members.least - len(members.required)), MAX_COUNT)
    limits = [] if members.others else [len(members.optional)]
    limits += [] if members.most is None else [members.most - len(members.required)]
    most = min(limits, default=MAX_COUNT + 1)
    has_room = "true" if most > MAX_COUNT else f"lt({_COUNT}, {most})"
    is_complete = f"eq({_NEXT}, {len(ordered)})"
    if flagged:
        is_complete = f"and({is_complete}, is_ones([{_FIRST_FLAG}:{_FIRST_FLAG + len(flagged)}]))"

    choices = [
        f"{each} {after}::incr({_NEXT}) %if eq({_NEXT}, {n})" for n, each in enumerate(ordered)
    ]
    for bit, each in enumerate(flagged, _FIRST_FLAG):
        choices.append(f"{each} {after}::set_bit({bit}) %if bit_clear({bit})")
    for bit, each in enumerate(tracked, _FIRST_FLAG + len(flagged)):
        choices.append(f"{each} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
    for repeatable, condition in (
        (untracked, "true"),
        (members.others, is_complete),
        (members.early_others, f"and(not({is_complete}), lt({_COUNT}, {_MAX_EARLY}))"),
    ):
        if repeatable:
            choices.append(
                f"{rules.rule(*repeatable)} {counted}::_ %if and({condition}, {has_room})"
            )
    if not choices:
        return closer

    close = f"{closer} %if and({is_complete}, ge({_COUNT}, {least}))"
    may_go_on = f"or(not({is_complete}), {has_room})"
    rules.define(f"{first}::_", close, f"{member}::_")
    rules.define(f"{member}::_", *choices)
    # The condition always holds. Without one, llguidance 1.9 inlines the rule and loses the `incr`.
    rules.define(f"{counted}::_", f"{after}::incr({_COUNT}) %if ge({_COUNT}, 0)")
    rules.define(f"{after}::_", close, f"{separator} {member}::_ %if {may_go_on}")
    return rules.rule(f"{first}::0")
