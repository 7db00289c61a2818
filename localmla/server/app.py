"""The routes."""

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
from localmla.server.apis.infill import InfillRequest, InfillWriter
from localmla.server.apis.messages.reply import MessagesWriter
from localmla.server.apis.messages.request import CountRequest, MessagesRequest
from localmla.server.apis.responses.codex import InterruptedTurns
from localmla.server.apis.responses.memory import ResponseMemory
from localmla.server.apis.responses.reply import ResponsesWriter
from localmla.server.apis.responses.request import ResponsesRequest
from localmla.server.apis.retrieval import EmbeddingsRequest, RerankRequest
from localmla.server.apis.tokenize import DetokenizeRequest, TokenizeRequest
from localmla.server.apis.writer import json_response
from localmla.server.desk import Desk
from localmla.server.errors import ApiError, speaks_anthropic
from localmla.server.ollama_routes import add_ollama_routes
from localmla.server.validation import explain

_NO_ROUTE = "there is no such route"


def make_app(desk: Desk) -> FastAPI:
    app = FastAPI(title="localmla", openapi_url=None, redirect_slashes=False)
    for kind in (HTTPException, RequestValidationError, LocalmlaError, Exception):
        app.add_exception_handler(kind, _refuse)

    interrupted, memory = InterruptedTurns(), ResponseMemory()

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return desk.generate(body, lambda model: ChatWriter(model, body))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        return desk.generate(body, lambda model: CompletionWriter(model, body))

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        if body.previous_response_id:
            body.continue_from(memory.recall(body.previous_response_id))
        return desk.generate(body, lambda model: ResponsesWriter(model, body, interrupted, memory))

    @app.post("/v1/messages")
    async def messages(body: MessagesRequest) -> Response:
        return desk.generate(body, MessagesWriter)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountRequest) -> dict[str, int]:
        request = body.to_request()
        async with desk.pool.use(desk.names.find_for(None, body.model)) as worker:
            return {"input_tokens": await worker.count_tokens(request)}

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingsRequest, http: Request) -> Response:
        done = await desk.retrieve(http, body.model, body.to_request())
        return json_response(body.reply(done.model.name, done.result))

    @app.post("/v1/rerank")
    async def rerank(body: RerankRequest, http: Request) -> Response:
        done = await desk.retrieve(http, body.model, body.to_request())
        return json_response(body.reply(done.model.name, done.result))

    @app.post("/infill")
    async def infill(body: InfillRequest) -> Response:
        return desk.generate(body, lambda model: InfillWriter(model, body))

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> dict[str, Any]:
        desk.check_new_turn(body.entries)
        request = body.to_request()
        async with desk.pool.use(desk.names.find_for(None, body.model), is_chat=False) as worker:
            tokens = await worker.tokenize(request, body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": worker.ready.context}

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> dict[str, str]:
        async with desk.pool.use(desk.names.find_for(None, body.model), is_chat=False) as worker:
            text = await worker.detokenize(body.tokens)
        return {"prompt": text, "content": text}  # as vLLM and llama.cpp call it

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        anthropic = speaks_anthropic(request)
        listed = desk.names.listed().items()
        cards = [models.card(name, one, desk.context_of(one), anthropic) for name, one in listed]
        return models.page(cards, anthropic)

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str, request: Request) -> dict[str, Any]:
        model = desk.names.find(name)
        return models.card(
            name or model.name, model, desk.context_of(model), speaks_anthropic(request)
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "loading" if desk.pool.is_loading else "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(await desk.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    add_ollama_routes(app, desk)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        refusal = explain(error.errors(), error.body)
    elif isinstance(error, HTTPException) and not isinstance(error, ApiError):
        asked = f"{request.method} {request.scope['path'][:200]}"
        advice = _directions(request.app) if error.status_code == 404 else ""
        refusal = ApiError(error.status_code, f"{error.detail}: {asked}.{advice}", reason=_NO_ROUTE)
        refusal.headers = error.headers
    else:
        refusal = ApiError.of(error)
    return refusal.response(request)


def _directions(app: FastAPI) -> str:
    routes = (route for route in app.routes if isinstance(route, APIRoute))
    paths = ", ".join(
        route.path for route in routes if route.include_in_schema and not route.param_convertors
    )
    return (
        f" This server has {paths}. OpenAI's clients take a base URL that ends in /v1, and "
        "Anthropic's and Ollama's one without it."
    )
