"""The server on a real socket, in a thread of the tests' process."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
import threading
import time
from concurrent.futures import Future
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple

import anthropic
import ollama
import openai
import pytest

from localmla.chat.markups.deepseek_v31 import BEGIN, CALL_BEGIN, CALL_END, END, SEPARATOR
from localmla.chat.updates import Accepted, Done, Scores, Text
from localmla.engine.events import Load
from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.server.access import Access
from localmla.server.listener import listen
from localmla.server.names import Names
from localmla.server.pool import Placement, Pool
from localmla.server.service import Service
from localmla.worker import WorkerLostError
from localmla.worker.wire import Ready
from tests.support import tiny
from tests.support.scripted import ScriptedWorker
from tests.support.serving import Client

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# The openai package calls plain completions deprecated.
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def body_for(route, text="Hello", limit=8):
    messages = [{"role": "user", "content": text}]
    return {
        CHAT: {"messages": messages, "max_tokens": limit},
        COMPLETIONS: {"prompt": text, "max_tokens": limit},
        RESPONSES: {"input": text, "max_output_tokens": limit},
        MESSAGES: {"messages": messages, "max_tokens": limit},
    }[route]


def calling(name, *arguments):
    """DeepSeek V3's markup, with a call for each of the arguments."""
    calls = (
        f"{CALL_BEGIN}function{SEPARATOR}{name}\n```json\n{json.dumps(each)}\n```{CALL_END}"
        for each in arguments
    )
    return BEGIN + "\n".join(calls) + END


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}"
    + calling("{{ c.function.name }}", {}).replace("{}", "{{ c.function.arguments | tojson }}")
    + "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if open_thought %}<think>{% endif %}{% endif %}"
)


def until(condition):
    deadline_s = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline_s, "It never came to pass."
        time.sleep(0.005)
    return found


def who(port, model):
    return port.json(COMPLETIONS, {"model": model, "prompt": "a"})["choices"][0]["text"]


def held(port):
    worker = until(lambda: port.workers)[-1]
    worker.holds = True
    return worker


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str

    def refusal(self, status=400):
        assert self.status == status, self.text
        return json.loads(self.text)["error"]["message"]


class Port(Client):
    @cached_property
    def openai(self):
        """Both packages are made to check each reply against their types."""
        strict = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="secret", **strict)

    @cached_property
    def anthropic(self):
        strict = {"max_retries": 0, "_strict_response_validation": True, "timeout": 600}
        return anthropic.Anthropic(base_url=self.url, api_key="secret", **strict)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, headers={"Authorization": "Bearer secret"})

    def call(self, path, body=None, headers=None, method=""):
        with self.sent(path, body, headers or {}, method) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def sequences(self, state):
        return self.metrics()[f'sequences{{state="{state}"}}']

    def pages(self, state):
        return self.metrics()[f'kv_pages{{state="{state}"}}']


@contextlib.contextmanager
def running(names, start_worker, access=Access(), idle_unload_s=None, holds=1):  # noqa: B008
    """There is room for so many models as it `holds`."""
    started = Future()

    async def place(model, tenants, is_for_chat):
        evicted = tenants[: max(0, len(tenants) + 1 - holds)]
        return Placement(evicted, lambda: start_worker(model.source))

    async def run():
        service = Service(names, Pool(place, idle_unload_s, Reporter()), access, Reporter())
        loop = asyncio.get_running_loop()
        started.set_result(lambda: loop.is_closed() or loop.call_soon_threadsafe(service.stop))
        await service.run_on(listener)

    with listen("127.0.0.1", 0, access) as listener:
        port = Port(listener.getsockname()[1])
        thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
        thread.start()
        port.stop, port.thread = started.result(60), thread
        try:
            yield port
        finally:
            port.stop()
            thread.join(60)
            assert not thread.is_alive()


def serving_tiny(original, scratch, context=16384):
    """The real worker and engine, with the tiny model, which has a token for each byte."""
    folder = shutil.copytree(original, scratch / "tiny")
    tiny.change_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    options = Options("cpu", 1, context=context, max_sequences=8, shares_context=True)
    names = Names(str(folder), [("claude-*", None), ("gpt-5-codex", None)])
    return running(names, lambda path: ScriptedWorker.start(path, options, Reporter()))


@dataclasses.dataclass
class StandIn:
    """In place of a worker, it replies with its folder's name: at once, unless it is held."""

    name: str
    alive: bool = True
    holds: bool = False
    open_asks: int = 0
    ending: dict = dataclasses.field(default_factory=lambda: {"reason": "stop"})
    ready = Ready(context=100, kernels="none")
    resident_bytes = 1000

    async def generate(self, request):
        self.last_request = request
        self.open_asks += 1
        try:
            yield Accepted(1)
            if request.echo:
                yield Scores([], of_prompt=True)
            while self.holds and self.alive:
                await asyncio.sleep(0.005)
            if not self.alive:
                raise WorkerLostError("It is gone.")
            yield Text(self.name)
            counts = {"cached_tokens": 0, "completion_tokens": 1, "reasoning_tokens": 0}
            counts |= {"drafted_tokens": 5, "accepted_tokens": 3}
            speeds = {"prefill_tps": 1, "decode_tps": 1}
            yield Done(stop=None, prompt_tokens=1, **self.ending, **counts, **speeds)
        finally:
            self.open_asks -= 1

    async def figures(self):
        return SimpleNamespace(load=Load(self.open_asks, 0, 0, 0, 0, 0), experts=None)

    async def close(self):
        self.alive = False
