"""A stand-in for the Hugging Face hub, on this machine, that serves folders."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

REPOSITORY, COMMIT = "makers/Tiny-Chat", "a" * 40
_PATH = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)/?(.*))?")


def source_shards(home):
    """How many a pull holds on disk, whole or begun."""
    files = home.glob("models/*/download/*/*")
    names = [path.name.removeprefix(".").removesuffix(".partial") for path in files]
    return len({name for name in names if name.endswith(".safetensors")})


class Files:
    """A repository's content."""

    def __init__(self, folder):
        self.folder = folder

    def names(self):
        return [str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()]

    def size(self, name):
        return (self.folder / name).stat().st_size

    def checksum(self, name):
        return hashlib.sha256((self.folder / name).read_bytes()).hexdigest()

    def chunks(self, name, start, stop):
        data = (self.folder / name).read_bytes()[start:stop]
        return (data[at : at + 2**14] for at in range(0, len(data), 2**14))


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.repositories = {REPOSITORY.lower(): Files(folder)}
        self.downloads = []  # (file, first byte), of requests that go to a file's end
        self.revisions = set()  # that files were asked for at
        self.sent_bytes = 0
        self.token = None
        self.latest = COMMIT
        self.down = self.ignores_ranges = False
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

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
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
        if not last:
            hub.downloads.append((name, start))
        if weights and not last:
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
            for chunk in chunks if self.command == "GET" else ():
                self.wfile.write(chunk)
                self.server.sent_bytes += len(chunk)
