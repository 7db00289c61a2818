import contextlib
import shutil

import pytest

from localmla.checkpoint.manifest import MANIFEST
from localmla.engine.options import Options
from localmla.errors import ModelError
from localmla.reporting import Reporter
from localmla.server.names import Names
from tests.support import tiny
from tests.support.scripted import ScriptedWorker

pytest.register_assert_rewrite("tests.server.support")

from tests.server.support import StandIn, calling, running  # noqa: E402

CONTEXT = 16384
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}"
    + calling("{{ c.function.name }}", {}).replace("{}", "{{ c.function.arguments | tojson }}")
    + "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if open_thought %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_port(tiny_original, tmp_path_factory):
    folder = shutil.copytree(tiny_original, tmp_path_factory.mktemp("served") / "tiny")
    tiny.change_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    options = Options("cpu", 1, context=CONTEXT, max_sequences=8, shares_context=True)
    names = Names(str(folder), [("claude-*", None), ("gpt-5-codex", None)])
    with running(names, lambda path: ScriptedWorker.start(path, options, Reporter())) as port:
        yield port


@pytest.fixture
def port(tiny_port, monkeypatch):
    """The tiny model, which has a token for each byte."""
    tiny_port.says = lambda script: monkeypatch.setattr(ScriptedWorker, "script", script)
    tiny_port.asked = lambda: ScriptedWorker.last_request
    return tiny_port


@pytest.fixture
def serve(home):
    """Starts a server of stand-ins, on which `one`, `two` and `broken` are installed."""
    for name in ("one", "two", "broken"):
        (folder := home / "models" / name / "int4").mkdir(parents=True)
        (folder / MANIFEST).write_text("{}")
    workers = []

    async def start_worker(folder):
        assert not any(worker.alive for worker in workers)
        if folder.parent.name == "broken":
            raise ModelError("Its weights are missing.")
        workers.append(StandIn(folder.parent.name))
        return workers[-1]

    def serve(default="one", aliases=(), **settings):
        port = stack.enter_context(running(Names(default, aliases), start_worker, **settings))
        port.workers = workers
        return port

    with contextlib.ExitStack() as stack:
        yield serve
