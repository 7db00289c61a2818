"""The settings of a reply. Only those that someone has changed are kept, over the model's own."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from localmla.chat.efforts import nearest_effort, reasons_at
from localmla.errors import InputError

Values = Mapping[str, float]  # by a knob's name
_EFFORTS = {1: "low", 2: "medium", 3: "high"}


class Knob(NamedTuple):
    name: str
    label: str
    about: str
    stops: tuple[float, ...]  # where the keys and the mouse put it; any between may be typed
    neutral: float | None  # None for one that is off until it is set
    unset: str = ""
    highest: float | None = None  # that may be typed, if beyond the last stop

    @property
    def is_whole(self) -> bool:
        return isinstance(self.stops[0], int)

    def show(self, value: float | None) -> str:
        if self.name == "thinking" and value is not None:
            return "on" if value else "off"
        if self.name == "effort" and value in _EFFORTS:
            return _EFFORTS[int(value)]
        if value is None:
            return self.unset or "default"
        if self.is_whole:
            return "off" if self.name == "top_k" and not value else str(value)
        return f"{value:.2f}" if round(value, 2) == value else f"{value:g}"

    def stepped(self, value: float | None, step: int) -> float | None:
        """Below the first stop, a knob that can be off is off."""
        value = self.neutral if value is None else value
        if value is None:
            return self.stops[0] if step > 0 else None
        if step > 0:
            return next((stop for stop in self.stops if stop > value), value)
        lowest = None if self.neutral is None else value
        return next((stop for stop in reversed(self.stops) if stop < value), lowest)

    def parse(self, text: str) -> float | None:
        if not text.strip():
            return None
        low, high = self.stops[0], self.highest or self.stops[-1]
        low = min(low, 1) if self.is_whole else low
        try:
            value = int(text) if self.is_whole else float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            kind = "a whole number" if self.is_whole else "a number"
            raise InputError(f"{self.label} takes {kind} from {low} to {high}.")
        return value


def _evenly(low: float, high: float, step: float) -> tuple[float, ...]:
    return tuple(round(float(low + n * step), 2) for n in range(round((high - low) / step) + 1))


_TOP_K = (0, 1, 2, 3, 5, 10, 20, 30, 40, 50, 64, 80, 100, 200)
_LENGTHS = tuple(2**n for n in range(4, 16))
_PENALTIES = _evenly(-2, 2, 0.1)
_ALL = (
    Knob("temperature", "Temperature", "0 picks the likeliest token", _evenly(0, 2, 0.05), 1.0),
    Knob("top_p", "Top-p", "Keeps this much of the chance", _evenly(0, 1, 0.05), 1.0),
    Knob("top_k", "Top-k", "Keeps so many tokens", _TOP_K, 0, highest=2**24),
    Knob("min_p", "Min-p", "Cuts below this share of the best", _evenly(0, 0.5, 0.01), 0.0, "", 1),
    Knob(
        "repetition_penalty",
        "Repetition",
        "Penalty on all tokens so far",
        _evenly(0.5, 2, 0.05),
        1.0,
    ),
    Knob("presence_penalty", "Presence", "Penalty on the reply's tokens", _PENALTIES, 0.0),
    Knob("frequency_penalty", "Frequency", "Penalty for each repeat", _PENALTIES, 0.0),
    Knob("seed", "Seed", "Makes a reply repeatable", tuple(range(100)), None, "random", 2**63 - 1),
    Knob("max_tokens", "Reply length", "In tokens", _LENGTHS, None, "no limit", 2**24),
    Knob("thinking", "Thinking", "From the next reply on", (0, 1), None, "auto"),
    Knob("effort", "Effort", "Of reasoning, from the next reply on", tuple(_EFFORTS), None, "auto"),
)
KNOBS = {knob.name: knob for knob in _ALL}
OWN_SETTINGS = ("seed", "max_tokens", "thinking", "effort")  # which a preset leaves alone

PRESETS: dict[str, Values] = {
    "Precise": {"temperature": 0.2, "top_p": 0.9},
    "Balanced": {"temperature": 0.7, "top_p": 0.95, "min_p": 0.05},
    "Creative": {"temperature": 1.1, "top_p": 1.0, "top_k": 0, "min_p": 0.05},
}


def effort_of(chosen: Values) -> str | None:
    return _EFFORTS.get(int(chosen.get("effort", 0)))


def knobs_for_effort(effort: str | None) -> Values:
    """As near as they come to one of the levels of `--reasoning-effort`."""
    if effort is None:
        return {}
    stops = {level: stop for stop, level in _EFFORTS.items()}
    level = nearest_effort(effort, list(stops))
    return {"thinking": int(bool(reasons_at(effort))), "effort": stops[level]}


def with_preset(chosen: Values, preset: str) -> Values:
    return {**{name: chosen[name] for name in OWN_SETTINGS if name in chosen}, **PRESETS[preset]}
