"""Fill-in-the-middle: the prompt from the text around a gap, and where the filling ends."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from localmla.chat.guard import Guard
from localmla.chat.request import GenerationRequest
from localmla.errors import InputError

_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"


class Markers(NamedTuple):
    """The control tokens that come before the prefix, before the suffix and before the filling."""

    prefix: str
    suffix: str
    middle: str


_SPELLINGS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite 3, StarCoder
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers(*(f"<{_BAR}fim{_LOW}{word}{_BAR}>" for word in ("begin", "hole", "end"))),  # DeepSeek
)
_REPOSITORY, _NEXT_FILE = "<|repo_name|>", "<|file_sep|>"  # Qwen's
# In the training data, these follow a filling that has no end token.
_ENDS = (_REPOSITORY, _NEXT_FILE, "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<reponame>")


def markers_among(controls: Mapping[str, int]) -> Markers | None:
    return next((each for each in _SPELLINGS if all(map(controls.__contains__, each))), None)


def infill_prompt(request: GenerationRequest, controls: Mapping[str, int], guard: Guard) -> str:
    """The text is guarded, so a marker that a source file spells stays text."""
    if (markers := markers_among(controls)) is None:
        error = InputError(
            "This model has no tokens for fill-in-the-middle. Choose one that has, such as a Qwen "
            "coder, or leave the suffix out."
        )
        error.reason = "the model has no tokens for fill-in-the-middle"
        raise error
    prefix, suffix = guard.value([request.prompt, request.suffix])
    gap = f"{markers.prefix}{prefix}{markers.suffix}{suffix}{markers.middle}"
    files = [guard.value(f"{name}\n{text}") for name, text in request.snippets]
    if not files or _NEXT_FILE not in controls:
        return "\n\n".join([*files, gap])
    head = f"{_REPOSITORY}project\n" if _REPOSITORY in controls else ""
    return _NEXT_FILE.join([head, *files, f"current\n{gap}"])


def infill_ends(controls: Mapping[str, int]) -> set[int]:
    ends = (*_ENDS, *(markers_among(controls) or ()))
    return {controls[text] for text in ends if text in controls}


class LineLimits:
    """Ends a filling where it leaves its block, or with a line once its time is up."""

    def __init__(self, min_indent: int, time_limit_s: float | None) -> None:
        self._min_indent, self._time_limit_s = min_indent, time_limit_s
        self._start_s: float | None = None
        self._indent: str | None = None  # held back, while a line has only white space
        self.is_over = False

    def add(self, text: str) -> str:
        """Returns what is surely part of the reply."""
        self._start_s = self._start_s or time.monotonic()
        limit_s, kept = self._time_limit_s, []
        is_late = limit_s is not None and time.monotonic() - self._start_s >= limit_s
        for character in text:
            if self.is_over:
                break
            if character == "\n":
                kept += [self._indent or "", character]
                self._indent, self.is_over = "", is_late
            elif self._indent is None:
                kept.append(character)
            elif character in " \t\r":
                self._indent += character
            elif len(self._indent) < self._min_indent:
                self.is_over = True
            else:
                kept += [self._indent, character]
                self._indent = None
        return "".join(kept)
