"""A drafter that knows what will come."""

import random

from localmla.engine.engine import Engine
from localmla.engine.speculation.speculator import Speculator


class Oracle:
    """It continues the text that starts with a sequence's prompt, and is right so often."""

    def __init__(self, texts, rightness, most=7):
        self._texts, self._rightness, self._most = texts, rightness, most
        self._chance = random.Random(0)

    def chances(self, sequence, most):
        return [1.0] * min(most, self._most)

    def draft(self, counts, step):
        return {sequence: self._draft(sequence, count) for sequence, count in counts.items()}

    def note_token(self, sequence, token):
        pass

    def _draft(self, sequence, count):
        prompt = list(sequence.request.prompt)
        text = next((text for text in self._texts if text[: len(prompt)] == prompt), [])
        right = text[len(sequence.tokens) :][:count]
        return [t if self._chance.random() < self._rightness else (t + 2) % 256 for t in right]


def drafting_with(runner, drafter):
    """An engine with an empty cache. The runner's plan must allow speculation."""
    return Engine(runner, Speculator({"oracle": drafter}, runner.plan.used_drafts))
