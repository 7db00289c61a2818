"""A `serve` that lasts for as long as any `launch` uses its port.

Each `launch` holds a shared lock, which the system lifts however it ends. The server waits for the
same lock alone, and stops once it has it. Run as a module, this is that server.
"""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from localmla.cli.client import Client
from localmla.errors import LocalmlaError, ResourceError
from localmla.files import home
from localmla.platform.locks import wait_for_lock

_POLL_S = 0.1
_LOG_LINES = 5  # that are shown of a server which has failed


@contextlib.contextmanager
def using_port(port: int) -> Iterator[None]:
    """It first waits for a server there that is on its way out."""
    _lock_path(port).parent.mkdir(parents=True, exist_ok=True)
    with wait_for_lock(_lock_path(port), is_shared=True):
        yield


def log_path(port: int) -> Path:
    return home() / "cache" / f"launch-{port}.log"


def start_server(client: Client, arguments: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Returns once the port answers, which is before the model has loaded."""
    log_path(client.port).parent.mkdir(parents=True, exist_ok=True)
    address = ["--host", client.host, "--port", str(client.port)]
    with log_path(client.port).open("wb") as log:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(client.port), *address, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, "LOCALMLA_API_KEY": client.key},
            start_new_session=True,  # Ctrl-C in the agent is not for it
        )
    while True:
        has_ended = server.poll() is not None
        with contextlib.suppress(ResourceError):  # it has the port, and is slow to answer
            if client.is_running():  # perhaps that of a `launch` which was a moment earlier
                return server
        if has_ended:
            raise failure(client.port)
        time.sleep(_POLL_S)


def failure(port: int) -> LocalmlaError:
    last = log_path(port).read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return LocalmlaError("\n".join([f"The server has ended. {log_path(port)} says:", *last]))


def _lock_path(port: int) -> Path:
    return home() / "locks" / f"launch-{port}"


def _serve(port: int, arguments: Sequence[str]) -> None:
    def stop_when_unused() -> None:
        with wait_for_lock(_lock_path(port), is_shared=False):
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()  # the next `launch` must not meet a server on its way out

    threading.Thread(target=stop_when_unused, daemon=True).start()
    sys.argv[1:] = ["serve", *arguments]
    runpy.run_module("localmla", run_name="__main__")


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2:])
