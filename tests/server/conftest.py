import contextlib

import pytest

from localmla.checkpoint.manifest import MANIFEST
from localmla.errors import ModelError
from localmla.server.names import Names
from tests.server.support import StandIn, running, serving_tiny
from tests.support.scripted import ScriptedWorker


@pytest.fixture(scope="session")
def tiny_port(tiny_original, tmp_path_factory):
    with serving_tiny(tiny_original, tmp_path_factory.mktemp("served")) as port:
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
    workers, room = [], {"holds": 1}

    async def start_worker(model):
        folder = model.path
        assert sum(worker.alive for worker in workers) < room["holds"]
        if folder.parent.name == "broken":
            raise ModelError("Its weights are missing.")
        workers.append(StandIn(folder.parent.name))
        return workers[-1]

    def serve(default="one", aliases=(), **settings):
        room.update(settings)
        port = stack.enter_context(running(Names(default, aliases), start_worker, **settings))
        port.workers = workers
        return port

    with contextlib.ExitStack() as stack:
        yield serve
