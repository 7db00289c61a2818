"""A model that writes what a test tells it to, behind the real engine, worker and port.

The script only narrows each step's choice to one token, so everything else runs as it does for
users. It replaces the request's grammar, if there is one.
"""

import dataclasses
import sys

from localmla.chat import processor
from localmla.chat.ask import Ask
from localmla.chat.matcher import bitmask
from localmla.worker import Worker, child


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptedAsk(Ask):
    script: str | None = None  # None leaves the model free


class ScriptGuide:
    def __init__(self, tokens):
        self._tokens, self._done = tokens, 0

    def allowed(self):
        return bitmask([self._tokens[self._done]]) if self._done < len(self._tokens) else None

    def accept(self, token):
        self._done += 1


class ScriptedProcessor(processor.ChatProcessor):
    def prepare(self, ask, context=None):
        generation = super().prepare(ask, context)
        if (script := getattr(ask, "script", None)) is not None:
            tokens = [*self.encoder.encode_continuation(script), min(self.end_tokens)]
            generation.request = dataclasses.replace(
                generation.request, grammar=ScriptGuide(tokens)
            )
        return generation


class ScriptedWorker(Worker):
    """Takes a `ScriptedAsk`. Any other request gets `script`: a text, or a function of the request.

    To put it behind the whole `serve` or `chat` command, call `script_every_worker` before `main`.
    """

    command = (sys.executable, "-P", "-c", f"from {__name__} import run_child; run_child()")
    script = None
    last_ask = None

    def ask(self, ask):
        ScriptedWorker.last_ask, script = ask, ScriptedWorker.script
        if script is not None and not isinstance(ask, ScriptedAsk):
            ask = ScriptedAsk(**vars(ask), script=script(ask) if callable(script) else script)
        return super().ask(ask)


def script_every_worker(script):
    """For the rest of this process, `Worker.start` starts a `ScriptedWorker`."""
    ScriptedWorker.script = script
    Worker.start = ScriptedWorker.start


def run_child():
    processor.ChatProcessor = ScriptedProcessor
    child.run()
