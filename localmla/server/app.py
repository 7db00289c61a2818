"""The routes."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from localmla.errors import LocalmlaError
from localmla.server.apis import models
from localmla.server.apis.chat.reply import ChatWriter
from localmla.server.apis.chat.request import ChatRequest
from localmla.server.apis.completions import CompletionRequest, CompletionWriter
from localmla.server.apis.dialogue import Dialogue
from localmla.server.apis.generation import Generation
from localmla.server.apis.history.new_turn import NewTurnCheck
from localmla.server.apis.messages.reply import MessagesWriter
from localmla.server.apis.messages.request import CountRequest, MessagesRequest
from localmla.server.apis.responses.codex import InterruptedTurns
from localmla.server.apis.responses.reply import ResponsesWriter
from localmla.server.apis.responses.request import ResponsesRequest
from localmla.server.apis.tokenize import TokenizeRequest
from localmla.server.apis.writer import Writer
from localmla.server.errors import ApiError, speaks_anthropic
from localmla.server.exchange import Exchange
from localmla.server.metrics import Metrics
from localmla.server.names import Model, Names
from localmla.server.pool import Pool
from localmla.server.validation import explain


def make_app(names: Names, pool: Pool, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="localmla", openapi_url=None, redirect_slashes=False)
    for kind in (HTTPException, RequestValidationError, LocalmlaError, Exception):
        app.add_exception_handler(kind, _refuse)

    check_new_turn, interrupted = NewTurnCheck(), InterruptedTurns()

    def generate(body: Generation, writer: Callable[[str], Writer]) -> Response:
        if isinstance(body, Dialogue):
            check_new_turn(body.entries)
        requests, model = body.to_requests(), names.find(body.model)
        return Exchange(pool, metrics, model, requests, writer(model.name), body.stream)

    def context_of(model: Model) -> int | None:
        worker = pool.worker_for(model)
        return worker.ready.context if worker else None

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return generate(body, lambda model: ChatWriter(model, body))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        return generate(body, lambda model: CompletionWriter(model, body))

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        return generate(body, lambda model: ResponsesWriter(model, body, interrupted))

    @app.post("/v1/messages")
    async def messages(body: MessagesRequest) -> Response:
        return generate(body, MessagesWriter)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountRequest) -> dict[str, int]:
        request = body.to_request()
        async with pool.use(names.find(body.model)) as worker:
            return {"input_tokens": await worker.count_tokens(request)}

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> dict[str, Any]:
        check_new_turn(body.entries)
        request = body.to_request()
        async with pool.use(names.find(body.model)) as worker:
            tokens = await worker.tokenize(request, body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": worker.ready.context}

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        anthropic = speaks_anthropic(request)
        listed = names.listed().items()
        cards = [models.card(name, one, context_of(one), anthropic) for name, one in listed]
        return models.page(cards, anthropic)

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str, request: Request) -> dict[str, Any]:
        model = names.find(name)
        return models.card(name or model.name, model, context_of(model), speaks_anthropic(request))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "loading" if pool.model and not pool.worker else "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(await metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        refusal = explain(error.errors(), error.body)
    elif isinstance(error, HTTPException) and not isinstance(error, ApiError):
        asked = f"{request.method} {request.scope['path'][:200]}"
        advice = _directions(request.app) if error.status_code == 404 else ""
        refusal = ApiError(error.status_code, f"{error.detail}: {asked}.{advice}")
        refusal.headers = error.headers
    else:
        refusal = ApiError.of(error)
    return refusal.response(request)


def _directions(app: FastAPI) -> str:
    routes = (route for route in app.routes if isinstance(route, APIRoute))
    paths = ", ".join(route.path for route in routes if not route.param_convertors)
    return (
        f" This server has {paths}. OpenAI's clients take a base URL that ends in /v1, and "
        "Anthropic's one without it."
    )
