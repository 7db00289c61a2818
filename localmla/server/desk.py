"""What every route does once it has read its request: find the model, and put it to work."""

import time
from collections.abc import Callable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from localmla.retrieval.request import RetrievalRequest, Retrieved
from localmla.server.apis.dialogue import Dialogue
from localmla.server.apis.generation import Generation
from localmla.server.apis.history.new_turn import NewTurnCheck
from localmla.server.apis.writer import Writer
from localmla.server.exchange import Exchange
from localmla.server.log import summary_of_retrieval
from localmla.server.metrics import WORK, Metrics
from localmla.server.names import Model, Names
from localmla.server.pool import Pool


class Retrieval(NamedTuple):
    model: Model
    result: Retrieved
    load_s: float
    total_s: float


class Desk:
    def __init__(self, names: Names, pool: Pool, metrics: Metrics) -> None:
        self.names, self.pool, self.metrics = names, pool, metrics
        self.check_new_turn = NewTurnCheck()

    def generate(
        self, body: Generation, writer: Callable[[str], Writer], keep_s: float | None = None
    ) -> Response:
        """`writer` takes the model's name."""
        if isinstance(body, Dialogue):
            self.check_new_turn(body.entries)
        requests, model = body.to_requests(), self.names.find_for(None, body.model)
        writing = writer(model.name)
        return Exchange(self.pool, self.metrics, model, requests, writing, body.stream, keep_s)

    async def retrieve(
        self, http: Request, name: str, request: RetrievalRequest, keep_s: float | None = None
    ) -> Retrieval:
        model = self.names.find_for("embedder" if request.query is None else "reranker", name)
        start_s = time.perf_counter()
        async with self.pool.use(model, sequences=0, is_chat=False, keep_s=keep_s) as worker:
            load_s = time.perf_counter() - start_s
            result = await worker.retrieve(request)
        total_s = time.perf_counter() - start_s
        http.scope[WORK] = summary_of_retrieval(model.name, result, total_s - load_s)
        return Retrieval(model, result, load_s, total_s)

    def context_of(self, model: Model) -> int | None:
        worker = self.pool.worker_for(model)
        return worker.ready.context if worker else None
