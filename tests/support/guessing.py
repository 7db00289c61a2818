"""A drafter that knows what will come."""

import random

from localmla.engine.speculation.speculator import Speculator


class Oracle:
    """It goes on in the text that starts with a job's prompt, and is right so often."""

    def __init__(self, texts, rightness, most=7):
        self._texts, self._rightness, self._most = texts, rightness, most
        self._chance = random.Random(0)

    def chances(self, job, most):
        return [1.0] * min(most, self._most)

    def guess(self, counts, step):
        return {job: self._guess(job, count) for job, count in counts.items()}

    def saw(self, job, token):
        pass

    def _guess(self, job, count):
        prompt = list(job.request.prompt)
        text = next((text for text in self._texts if text[: len(prompt)] == prompt), [])
        right = text[len(job.tokens) :][:count]
        return [
            own if self._chance.random() < self._rightness else (own + 2) % 256 for own in right
        ]


def guess_with(engine, drafter):
    engine.speculator = Speculator({"oracle": drafter})
