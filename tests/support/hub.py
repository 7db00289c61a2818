"""A stand-in for the Hugging Face hub, on this machine, that serves one folder."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY, COMMIT = "makers/Tiny-Chat", "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.downloads = []  # (file, first byte)
        self.token = None
        self.latest = COMMIT
        self.claimed_bytes = None  # for the weights
        self.breaks = self.corrupts = self.down = False
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if REPOSITORY.lower() not in path.lower() or hub.down:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            info = {
                "id": REPOSITORY,
                "sha": COMMIT if COMMIT in path else hub.latest,
                "siblings": files,
            }
            return self._reply(200, json.dumps(info).encode(), {})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401, b"", {"X-Error-Code": "GatedRepo"})
        return self._send_file(path.rpartition("/")[2])

    do_HEAD = do_GET

    def _send_file(self, name):
        hub, weights = self.server, name.endswith(".safetensors")
        data = (hub.folder / name).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            size = hub.claimed_bytes if weights and hub.claimed_bytes else len(data)
            return self._reply(200, b"", {**headers, "Content-Length": size})
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        hub.downloads.append((name, start))
        body, headers["Content-Length"] = data[start:], len(data) - start
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if weights and hub.corrupts:
            body = body[:-1] + bytes([body[-1] ^ 1])
        if weights and hub.breaks:
            body, hub.down = body[: len(body) * 2 // 3], True
        return self._reply(206 if start else 200, body, headers)

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
