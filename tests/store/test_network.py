"""The network fails in the open: a time-out, a notice and the real cause. All on loopback."""

import contextlib
import signal
import socket
import socketserver
import subprocess
import threading

import pytest
from huggingface_hub import close_session, constants

from localmla.store import hub as hub_client
from localmla.store import retrying
from tests.store.support import NAME, pull
from tests.support.cli import command, environment, localmla_here

LIMITED = 429, {"RateLimit": '"resolvers";r=0;t=280'}, b""
# Each kind of request that a pull makes.
REQUESTS = {
    "listing": lambda method, path: path.startswith("/api/"),
    "description": lambda method, path: method == "HEAD" and path.endswith(".safetensors"),
    "config": lambda method, path: method == "GET" and path.endswith("config.json"),
    "weights": lambda method, path: method == "GET" and path.endswith(".safetensors"),
}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES_S", (0, 0))
    close_session()


@pytest.fixture
def clock(monkeypatch):
    """Pauses pass at once, and are listed."""
    pauses_s = []

    def sleep(retries, seconds):
        if seconds > 0:
            pauses_s.append(seconds)
            retries._traffic.limited_until = 0

    monkeypatch.setattr(retrying.Retries, "_sleep", sleep)
    return pauses_s


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def fall_silent(hub, when):
    hub.answer = lambda *request: when(*request) and hub.closing.wait() and (500, {}, b"")


@pytest.mark.parametrize(
    ("command", "kind"), [*(("pull", kind) for kind in REQUESTS), ("plan", "listing")]
)
def test_silence_gets_a_notice_and_then_a_time_out(command, kind, hub, monkeypatch):
    """Even if HF_HUB_ETAG_TIMEOUT says to wait for years."""
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5 if kind[0] in "cw" else 60)
    monkeypatch.setattr(hub_client, f"LONGEST_{kind.upper()}_S", 0.5, raising=False)
    monkeypatch.setattr(retrying, "SILENCE_S", 0.05)
    monkeypatch.setattr(retrying, "PAUSES_S", (0,))
    fall_silent(hub, REQUESTS[kind])
    notices, _, error = localmla_here(command, NAME).refusal().partition("Error: ")
    assert "Waiting for the hub" in notices and "timed out" in error and "HF_ENDPOINT" in error


def test_a_download_that_stalls_goes_on_over_a_new_connection(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    stalls = iter([True])
    hub.watch = lambda _, position: position and next(stalls, False) and hub.closing.wait()
    assert pull(NAME).json() and [start for _, start in hub.downloads if start] == [2**14]


def test_ctrl_c_does_not_wait_for_a_silent_hub(hub):
    asked = threading.Event()
    fall_silent(hub, lambda *request: REQUESTS["description"](*request) and not asked.set())
    with subprocess.Popen(
        command("pull", NAME),
        env=environment(HF_HUB_ETAG_TIMEOUT="1000"),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_rate_limit_is_waited_out_in_the_open(kind, hub, clock):
    answers = iter([LIMITED])
    hub.answer = lambda *request: REQUESTS[kind](*request) and next(answers, None)
    done = pull(NAME)
    assert done.json() and done.err.count("Waiting 280 s") == 1 and "HF_TOKEN" in done.err
    assert max(clock) == pytest.approx(280, abs=30)


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "120"}, 120),
        ({"Retry-After": "120", "RateLimit": '"api";r=400;t=7'}, 120),
        ({"Retry-After": "soon"}, 30),
        ({}, 30),
    ],
)
def test_other_ways_to_state_a_rate_limit(headers, wait_s, hub, clock):
    answers = iter([(429, headers, b"")])
    hub.answer = lambda *_: next(answers, None)
    assert f"Waiting {wait_s} s" in localmla_here("plan", NAME, "--device", "cpu").err


@pytest.mark.parametrize("retry_after", ["0", "280", "86400", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_rate_limit_that_does_not_end_is_an_error(retry_after, hub, clock, monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES_S", (0.25, 60))
    hub.answer = lambda *_: (429, {"Retry-After": retry_after}, b"")
    error = pull(NAME).refusal().partition("Error: ")[2]
    assert "HTTP 429" in error and "HF_TOKEN" in error and "connection" not in error
    assert sum(clock) <= retrying.LONGEST_RATE_LIMIT_S and hub.requests < 30


@pytest.mark.parametrize(
    ("answer", "named", "tries"),
    [
        ((503, {"X-Error-Message": "Under repair"}, b""), "failing (HTTP 503: Under repair)", 3),
        ((400, {"X-Error-Message": "Too large"}, b""), "refused (HTTP 400: Too large)", 1),
        ((401, {"X-Error-Message": "Token expired"}, b""), "Token expired", 1),
        ((200, {}, b"<html>Sign in to the hotel's network"), "a login page", 3),
    ],
)
def test_the_message_has_the_hubs_own_reason(answer, named, tries, hub):
    hub.answer = lambda *_: answer
    assert named in pull(NAME).refusal() and hub.requests == tries


def test_an_endpoint_that_is_mistaken_is_named(closed_port, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed_port}")
    assert "the hub refuses the connection. Check HF_ENDPOINT" in pull(NAME).refusal()
    monkeypatch.setattr(constants, "ENDPOINT", f"127.0.0.1:{closed_port}")
    assert "HF_ENDPOINT must start with" in pull(NAME).refusal()


class _Socks5(socketserver.StreamRequestHandler):
    """A proxy with no password, which leads to the test's hub and nowhere else."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        port = int.from_bytes(self.request.recv(512)[-2:], "big")
        self.server.ports.add(port)
        with socket.create_connection(self.server.hub.server_address) as onward:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=_relay, args=(onward, self.request), daemon=True).start()
            _relay(self.request, onward)


def _relay(origin, target):
    with contextlib.suppress(OSError):
        while data := origin.recv(2**16):
            target.sendall(data)


@pytest.fixture
def set_proxy(monkeypatch):
    for name in ("NO_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    return monkeypatch.setenv


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
def test_a_socks_proxy_works(scheme, hub, set_proxy):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Socks5) as proxy:
        proxy.daemon_threads, proxy.hub, proxy.ports = True, hub, set()
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        set_proxy("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}/")
        done = pull(NAME)
        proxy.shutdown()
    assert done.json() and proxy.ports == {hub.server_port}


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [
        ("ALL_PROXY", "socks4"),
        ("ALL_PROXY", "socks"),
        ("all_proxy", "socks5"),
        ("HTTP_PROXY", "http"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(variable, scheme, closed_port, set_proxy):
    set_proxy(variable, f"{scheme}://me:secret@127.0.0.1:{closed_port}")
    refusal = pull(NAME).refusal()
    assert variable in refusal and "secret" not in refusal
