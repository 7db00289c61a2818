"""What is told of the server's work: `/metrics`, and a line for each request. Never a prompt."""

import contextlib
import time
from collections.abc import Iterator
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from localmla.chat.updates import Done
from localmla.engine.events import Load
from localmla.reporting import Reporter
from localmla.server.errors import FAILURE
from localmla.server.pool import Pool
from localmla.worker import Figures, WorkerLostError

WORK = "localmla.work"  # in the scope: a sentence on what a model has done for the request
_CLIENT_LEFT = 499  # as nginx has it
_NOTHING_LOADED = Load(0, 0, 0, 0, 0, 0)


class Metrics:
    def __init__(self, pool: Pool, reporter: Reporter) -> None:
        self._pool, self.reporter = pool, reporter
        self._figures: list[Figures] = []  # of the chat models, with the last used first
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "localmla_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._tokens = Counter(
            "localmla_tokens", "Of finished replies.", ["kind"], registry=registry
        )
        self.first_token_s = Histogram(
            "localmla_first_token_seconds",
            "From a request to the first of its reply, with any wait.",
            buckets=(0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=registry,
        )
        registry.register(self)

    def count(self, done: Done) -> None:
        self._tokens.labels("prompt").inc(done.prompt_tokens)
        self._tokens.labels("cached").inc(done.cached_tokens)
        self._tokens.labels("completion").inc(done.completion_tokens)
        self._tokens.labels("drafted").inc(done.drafted_tokens)
        self._tokens.labels("accepted").inc(done.accepted_tokens)

    def observed(self, app: ASGIApp) -> ASGIApp:
        async def observe(scope: Scope, receive: Receive, send: Send) -> None:
            status, is_whole, start_s = 0, False, time.perf_counter()

            async def noting(message: Message) -> None:
                nonlocal status, is_whole
                status = message.get("status", status)
                is_whole = "body" in message and not message.get("more_body")
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                note(scope, status if is_whole else _CLIENT_LEFT, time.perf_counter() - start_s)

        def note(scope: Scope, status: int, elapsed_s: float) -> None:
            told = [scope.get(WORK)]
            if failure := scope.get(FAILURE):  # a stream has said 200 by then
                status = failure.status_code
                told.append(failure.for_log())
            route = scope["route"].path_format if "route" in scope else "other"
            self._requests.labels(route, status).inc()
            if scope["method"] == "POST" or status >= 400:  # not every probe and scrape
                path = quote(scope["path"][:100])
                line = f"{scope['method']} {path} {status} {elapsed_s:.2f} s."
                self.reporter.notice(" ".join([line, *filter(None, told)]))

        return observe

    async def text(self) -> bytes:
        figures = []
        for worker in (each.worker for each in self._pool.loaded if not each.model.kind):
            with contextlib.suppress(WorkerLostError):
                figures.append(await worker.figures())
        self._figures = figures
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        loads = (each.load for each in self._figures)
        load = Load(*map(sum, zip(_NOTHING_LOADED, *loads, strict=True)))
        waiting = load.waiting + self._pool.waiting_sequences
        yield _states("sequences", "Replies in hand.", running=load.running, waiting=waiting)
        pages = {"free": load.free_pages, "cached": load.cached_pages, "used": load.used_pages}
        yield _states("kv_pages", "Pages of the KV cache.", **pages)
        yield CounterMetricFamily("localmla_preemptions", "Since loading.", load.preemptions)
        if experts := next((each.experts for each in self._figures if each.experts), None):
            yield GaugeMetricFamily("localmla_expert_hit_ratio", "In VRAM.", experts.hit_rate)


def _states(name: str, description: str, **counts: int) -> Metric:
    family = GaugeMetricFamily(f"localmla_{name}", description, labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family
