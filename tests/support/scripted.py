"""A model that writes what a test tells it to, behind the real engine, worker and port.

The script only narrows each step's choice to one token, so everything else runs as it does for
users. It replaces the request's grammar, if there is one.
"""

import dataclasses
import sys

from localmla.chat import processor
from localmla.chat.matcher import bitmask
from localmla.chat.request import GenerationRequest
from localmla.worker import Worker, child


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptedRequest(GenerationRequest):
    script: str | None = None  # None leaves the model free


class ScriptMatcher:
    def __init__(self, tokens):
        self._tokens, self._done = tokens, 0

    def allowed(self):
        return bitmask([self._tokens[self._done]]) if self._done < len(self._tokens) else None

    def accept(self, token):
        self._done += 1


class ScriptedProcessor(processor.ChatProcessor):
    def prepare(self, request, context=None):
        generation = super().prepare(request, context)
        if (script := getattr(request, "script", None)) is not None:
            tokens = [*self.encoder.encode_continuation(script), min(self.end_tokens)]
            generation.engine_request = dataclasses.replace(
                generation.engine_request, grammar=ScriptMatcher(tokens)
            )
        return generation


class ScriptedWorker(Worker):
    """Takes a `ScriptedRequest`. Any other gets `script`: a text, or a function of the request.

    To put it behind the whole `serve` or `chat` command, call `script_every_worker` before `main`.
    """

    command = (sys.executable, "-P", "-c", f"from {__name__} import run_child; run_child()")
    script = None
    last_request = None

    def generate(self, request):
        ScriptedWorker.last_request, script = request, ScriptedWorker.script
        if script is not None and not isinstance(request, ScriptedRequest):
            request = ScriptedRequest(
                **vars(request), script=script(request) if callable(script) else script
            )
        return super().generate(request)


def script_every_worker(script):
    """For the rest of this process, `Worker.start` starts a `ScriptedWorker`."""
    ScriptedWorker.script = script
    Worker.start = ScriptedWorker.start


def run_child():
    processor.ChatProcessor = ScriptedProcessor
    child.run()
