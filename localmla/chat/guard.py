"""Keeps text that spells a control token from becoming one, by marking a cut inside it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from localmla.chat.template import Verbatim

_CUT = "\ufdd0"  # a non-character, which Unicode reserves for a program's own use
_OWN_CUT = _CUT + "\ufdd1"  # for one that the text itself holds


class Guard:
    def __init__(self, controls: Collection[str]) -> None:
        choices = (
            f"{re.escape(first)}(?={'|'.join(re.escape(c[1:]) for c in controls if c[0] == first)})"
            for first in {control[0] for control in controls}
        )
        self._control = re.compile("|".join(choices) or "(?!)")
        self._starts = {control[:size] for control in controls for size in range(1, len(control))}
        self._longest = max(map(len, controls), default=0)
        self._tag_names = {re.sub("^</?|>$", "", control) for control in controls}

    def text(self, text: str) -> str:
        return self._control.sub(r"\g<0>" + _CUT, text.replace(_CUT, _OWN_CUT))

    def value(self, value: Any, is_schema: bool = False) -> Any:
        """Every string in it, also against what a template may put next to that string."""
        if isinstance(value, Verbatim):
            return Verbatim(self._field(value))
        if isinstance(value, str):
            return self._field(value)
        if isinstance(value, list | tuple):
            return [self.value(each, is_schema) for each in value]
        if not isinstance(value, Mapping):
            return value
        guarded = {}
        for key, each in value.items():
            # Some templates make a tag of each keyword of a schema.
            cut = _CUT if is_schema and key in self._tag_names else ""
            if is_schema and key == "properties" and isinstance(each, Mapping):
                guarded[key] = {self.value(k): self.value(v, is_schema) for k, v in each.items()}
            else:
                guarded[cut + self._field(str(key))] = self.value(each, is_schema)
        return guarded

    def _field(self, text: str) -> str:
        text = self.text(text)
        sizes = range(1, min(len(text), self._longest) + 1)
        return text + _CUT if any(text[-size:] in self._starts for size in sizes) else text


def unguarded_parts(text: str) -> list[str]:
    """Each is to be tokenized apart."""
    return [part.replace(_OWN_CUT, _CUT) for part in re.split(f"{_CUT}(?!{_OWN_CUT[1]})", text)]
