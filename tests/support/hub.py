"""A stand-in for the Hugging Face hub, on this machine, that serves folders."""

import contextlib
import hashlib
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import close_session, constants

from localmla.files import disk_bytes

REPOSITORY, COMMIT = "makers/Tiny-Chat", "a" * 40
_PATH = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)/?(.*))?")


def source_bytes(home):
    """How much of the weights a pull holds on disk."""
    return disk_bytes(home.glob("models/*/download/*/.*.piece"))


class Files:
    """A repository's content."""

    chunk_bytes = 2**14

    def __init__(self, folder):
        self.folder = folder

    def names(self):
        return [str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()]

    def size(self, name):
        return (self.folder / name).stat().st_size

    def checksum(self, name):
        return hashlib.sha256((self.folder / name).read_bytes()).hexdigest()

    def chunks(self, name, start, stop):
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            for at in range(start, stop, self.chunk_bytes):
                yield file.read(min(self.chunk_bytes, stop - at))


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.repositories = {REPOSITORY.lower(): Files(folder)}
        self.requests = 0
        self.downloads = []  # (file, first byte), of requests for more than a header
        self.revisions = set()  # that files were asked for at
        self.sent_bytes = 0
        self.token = None
        self.latest = COMMIT
        self.down = self.ignores_ranges = False
        self.answer = lambda method, path: (
            None
        )  # or a status, headers and body, in place of its own
        self.most_bytes = None  # in one response
        self.bytes_per_s = None  # on each connection
        self.closing = threading.Event()
        # These concern downloads of weights.
        self.claimed_bytes = None
        self.statuses = []  # answers to give first
        self.corrupts = 0  # how many of them
        self.watch = lambda name, position: None  # before each chunk. True drops the connection
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve_this_process(self, monkeypatch):
        """The library reads its variables only once, on import."""
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)
        endpoint, cache = self.variables["HF_ENDPOINT"], self.variables["HF_HUB_CACHE"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def __exit__(self, *_):
        self.closing.set()
        close_session()  # or a test's proxy variables would last into the next
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests += "agent-harnesses" not in self.path  # which the library asks for once
        if answer := hub.answer(self.command, self.path):
            status, headers, body = answer
            return self._reply(status, {**headers, "Content-Length": len(body)}, [body])
        api, repository, revision, name = _PATH.fullmatch(self.path.partition("?")[0]).groups()
        files = hub.repositories.get(repository.lower())
        if not files or hub.down:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if api:
            siblings = [{"rfilename": name} for name in files.names()]
            info = {"id": repository, "sha": revision or hub.latest, "siblings": siblings}
            body = json.dumps(info).encode()
            return self._reply(200, {"Content-Length": len(body)}, [body])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        hub.revisions.add(revision)
        return self._send_file(files, unquote(name))

    do_HEAD = do_GET

    def _send_file(self, files, name):
        hub, size, weights = self.server, files.size(name), name.endswith(".safetensors")
        if self.command == "HEAD":
            size = hub.claimed_bytes if weights and hub.claimed_bytes else size
            tags = {"X-Repo-Commit": COMMIT, "ETag": f'"{files.checksum(name)}"'}
            return self._reply(200, {**tags, "Content-Length": size})
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        start, stop = (0, size) if hub.ignores_ranges else (int(first), int(last or size - 1) + 1)
        chunks = files.chunks(name, start, stop)
        if hub.most_bytes and stop - start > hub.most_bytes:
            return self._reply(400, {"X-Error-Message": "Too large; ask for a range"})
        header_bytes = 8 + int.from_bytes(b"".join(files.chunks(name, 0, 8)), "little")
        is_download = not weights or not last or int(last) >= header_bytes
        if is_download:
            hub.downloads.append((name, start))
        if weights and is_download:
            if hub.statuses:
                return self._reply(hub.statuses.pop(0), {})
            chunks = self._troubled(name, start, chunks)
        headers = {"Content-Length": stop - start}
        if stop - start == size:
            return self._reply(200, headers, chunks)
        span = f"bytes {start}-{stop - 1}/{size}"
        return self._reply(206, {**headers, "Content-Range": span}, chunks)

    def _troubled(self, name, position, chunks):
        hub = self.server
        for chunk in chunks:
            if hub.watch(name, position):
                self.close_connection = True
                return
            if hub.corrupts and not position:
                chunk, hub.corrupts = chunk[:-1] + bytes([chunk[-1] ^ 1]), hub.corrupts - 1
            position += len(chunk)
            yield chunk

    def _reply(self, status, headers, chunks=()):
        self.send_response(status)
        for name, value in {"Content-Length": 0, **headers}.items():
            self.send_header(name, str(value))
        with contextlib.suppress(ConnectionError):  # the client has all it wants, or was killed
            self.end_headers()
            due_s = time.monotonic()
            for chunk in chunks if self.command == "GET" else ():
                if rate := self.server.bytes_per_s:
                    due_s = max(due_s, time.monotonic() - 0.01) + len(chunk) / rate
                    time.sleep(max(0, due_s - time.monotonic()))
                self.wfile.write(chunk)
                self.server.sent_bytes += len(chunk)
