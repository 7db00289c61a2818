"""Someone else's OpenAI-compatible server, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(text=None, finish_reason=None, **delta):
    return {"choices": [{"delta": {"content": text, **delta}, "finish_reason": finish_reason}]}


class Server(ThreadingHTTPServer):
    """A reply is an iterable of chunks, or a status, a body and any headers."""

    def __init__(self, *replies, owner="someone"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests, self.key = list(replies), [], None
        self.cards = [{"id": "their-model", "owned_by": owner}]
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._answer(401, "{}")
        elif self.path == "/v1/models":
            self._answer(200, json.dumps({"data": self.server.cards}))
        else:
            self._answer(404, "<html>Not found</html>")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(json.loads(body))
        if isinstance(reply := self.server.replies.pop(0), tuple):
            self._answer(*reply)
            return
        self._answer(200, "", {"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            for each in reply:
                self.wfile.write(f"data: {json.dumps(each)}\n\n".encode())

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())
