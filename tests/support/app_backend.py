"""A backend that says what it is told to, and a window around it."""

import asyncio
import itertools
import math
import re

import numpy as np

from localmla.chat.request import PromptTooLongError
from localmla.chat.updates import Accepted, Done, Progress, Reasoning, Score, Scores, Text
from localmla.engine.offload.report import ExpertReport
from localmla.errors import InputError
from localmla.tui.backends.backend import Backend, Offer, Profile, Readings
from localmla.tui.chats.knobs import KNOBS

DEFAULTS = {
    "temperature": 0.6,
    "top_p": 0.95,
    "top_k": 20,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_CHANCES = (0.97, 0.99, 0.7, 0.95, 0.4, 0.93, 0.2, 0.98, 0.05)


def tokens_of(text):
    return re.findall(r"\n| *[^ \n]+| +", text)


def scored(token, index):
    def score(text, chance, top=()):
        return Score(0, text, text.encode(), math.log(chance), top)

    chance = _CHANCES[index % len(_CHANCES)]
    return score(token, chance, [score(token, chance), score(" other", (1 - chance) / 2)])


class Scripted(Backend):
    """A reply is a list of steps: text, `Reasoning`, an event to wait for, or an error to raise.

    Its clock moves by 20 ms for each token, so that all figures are the same in every run.
    """

    def __init__(self, *replies, shape=(24, 32), context=4096):
        self.replies, self.shape, self.context = list(replies), shape, context
        self.models = [Offer("tiny-moe", "For tests", 8 * 10**8, runs="in VRAM and RAM")]
        self.asked, self.retuned, self.loads = [], [], []
        self.load_steps, self.hub_answers = [], asyncio.Event()
        self.is_writing = self.alive = False
        self.tokens = 0
        self.drafts = 0, 0  # accepted, of how many

    def clock(self):
        return self.tokens / 50

    @property
    def is_loaded(self):
        return self.alive

    async def offers(self):
        return self.models

    async def fetch(self, name, reporter, agrees):
        if not await self.has(name):
            await self.hub_answers.wait()
            if not await agrees(f"{name} is large."):
                raise InputError("Nothing was downloaded.")

    async def load(self, name, reporter):
        self.alive = False
        self.loads.append(name)
        with reporter.task("Loading", 4) as advance:
            advance(1)
            while self.load_steps:
                await _obey(self.load_steps.pop(0))
        self.alive = True
        return Profile(name, KNOBS, DEFAULTS, self.context, "scripted")

    async def reply(self, chat, chosen, wants_scores):
        messages = chat.prompt()
        count = sum(len(tokens_of(message.content)) for message in messages)
        if count > self.context:
            raise PromptTooLongError("Too long.", count, self.context)
        self.asked.append(([(each.role, each.content) for each in messages], dict(chosen)))
        steps, written = self.replies.pop(0) if self.replies else "Fine.", itertools.count()
        self.is_writing = True
        try:
            yield Accepted(count)
            yield Progress(count // 2, count, count // 2)
            for step in [steps] if isinstance(steps, str) else steps:
                if not isinstance(step, str | Reasoning):
                    await _obey(step)
                    continue
                kind, text = (Text, step) if isinstance(step, str) else (Reasoning, step.text)
                for token in tokens_of(text):
                    self.tokens += 1
                    yield Scores([scored(token, next(written))])
                    yield kind(token)
            total = next(written)
            yield Done(
                reason="length" if count + total >= self.context else "stop",
                stop=None,
                prompt_tokens=count,
                cached_tokens=count // 2,
                completion_tokens=total,
                reasoning_tokens=0,
                prefill_tps=400,
                decode_tps=50,
                drafted_tokens=self.drafts[1],
                accepted_tokens=self.drafts[0],
            )
        finally:
            self.is_writing = False

    def retune(self, chosen):
        if self.is_writing:
            self.retuned.append(dict(chosen))

    async def readings(self):
        return Readings(None, 3 * 2**30, 6 * 2**30, self.shape and self._experts())

    async def close(self):
        self.alive = False

    def _experts(self):
        layers, experts = np.indices(self.shape)
        uses = (7 * layers + 13 * experts) % 11 * self.tokens
        in_vram = experts < self.shape[1] // 2
        return ExpertReport(uses, in_vram, int(uses[in_vram].sum()))


async def _obey(step):
    if isinstance(step, Exception):
        raise step
    await (step.wait() if isinstance(step, asyncio.Event) else step())
