"""The figures of a reply, worked out from when its events arrive."""

import time
from collections.abc import Callable
from typing import Any

from localmla.chat.updates import Accepted, Done, Progress, Reasoning, Scores, Text, Update

_SAMPLE_S = 0.25
_SAMPLES = 120
_DETAILS = (
    *("prompt_tokens", "reused_tokens", "tokens", "drafted_tokens", "accepted_tokens"),
    *("first_token_s", "prefill_tps", "decode_tps"),
)


class Meter:
    """None is what is not known, or not yet."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self.speeds: list[float] = []  # across replies
        self.start()

    def start(self) -> None:
        self.prompt_tokens: int | None = None
        self.reused_tokens: int | None = None
        self.first_token_s: float | None = None
        self.decode_tps: float | None = None
        self.prefill_tps: float | None = None
        self.drafted_tokens = self.accepted_tokens = 0
        self.read_tokens = self.tokens = self._scored = self._pieces = 0
        self._start_s = self._first_s = self._sample_s = self._clock()
        self._first_tokens = self._sample_tokens = 0

    def recall(self, details: dict[str, Any]) -> None:
        """Those of a reply that was written earlier."""
        self.start()
        for name in details.keys() & _DETAILS:
            setattr(self, name, details[name])

    def details(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DETAILS}

    @property
    def context_tokens(self) -> int | None:
        return None if self.prompt_tokens is None else self.prompt_tokens + self.tokens

    def add(self, update: Update) -> None:
        match update:
            case Accepted():
                self.prompt_tokens = update.prompt_tokens
            case Progress():
                self.read_tokens, self.reused_tokens = update.done, update.cached
            case Scores():
                self._scored += len(update.tokens)
                self._count()
            case Text() | Reasoning():
                self._pieces += 1
                self._count()
            case Done():
                self.prompt_tokens = update.prompt_tokens or None
                self.reused_tokens = update.cached_tokens if update.prompt_tokens else None
                self.tokens = update.completion_tokens or self.tokens
                self.drafted_tokens = update.drafted_tokens
                self.accepted_tokens = update.accepted_tokens
                self.prefill_tps = update.prefill_tps or None
                self.decode_tps = update.decode_tps or self.decode_tps

    def _count(self) -> None:
        """A server that sends no scores is taken to send a token in each piece."""
        now_s, self.tokens = self._clock(), self._scored or self._pieces
        if self.first_token_s is None:
            self.first_token_s = now_s - self._start_s
            self._first_s = self._sample_s = now_s
            self._first_tokens = self._sample_tokens = self.tokens
        elif now_s - self._sample_s >= _SAMPLE_S:
            speed = (self.tokens - self._sample_tokens) / (now_s - self._sample_s)
            self.speeds = [*self.speeds[-_SAMPLES:], speed]
            self.decode_tps = (self.tokens - self._first_tokens) / (now_s - self._first_s)
            self._sample_s, self._sample_tokens = now_s, self.tokens
