"""Starts `localmla serve` on a free loopback port, and talks to it with the standard library."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOCALMLA = [sys.executable, "-m", "localmla"]
_JSON = {"Content-Type": "application/json"}


@dataclass
class Client:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def sent(
        self, path: str, body: Any = None, headers: Mapping[str, str] = {}, method: str = ""
    ) -> Iterator[http.client.HTTPConnection]:
        """Leaving closes the connection, whether or not the reply has come."""
        data = body if isinstance(body, bytes | Iterator | None) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        with contextlib.closing(connection):
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            yield connection

    def json(self, path: str, body: Any = None) -> Any:
        with self.sent(path, body, _JSON) as connection:
            return json.load(_checked(connection))

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        body = {**body, "stream": True}
        with self.sent(path, body, _JSON) as connection, _checked(connection) as lines:
            yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))

    def metrics(self) -> dict[str, float]:
        with self.sent("/metrics") as connection:
            text = _checked(connection).read().decode()
        return {name: float(n) for name, n in re.findall(r"^localmla_(.+) (\S+)$", text, re.M)}


@dataclass
class Server(Client):
    process: subprocess.Popen[bytes]
    log: Path


@contextlib.contextmanager
def serving(*arguments: object, variables: Mapping[str, str] | None = None) -> Iterator[Server]:
    command = [*LOCALMLA, "serve", *map(str, arguments), "--port", "0"]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=file, env=variables) as process,
    ):
        log = Path(file.name)
        try:
            while not (found := re.search(r"http://127.0.0.1:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.05)
            yield Server(int(found[1]), process, log)
        finally:
            process.terminate()


def _checked(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {response.read().decode()}")
    return response
