"""The routes of Ollama's API."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.responses import PlainTextResponse

from localmla.server.apis.ollama import models
from localmla.server.apis.ollama.reply import ChatWriter, GenerateWriter, OllamaWriter, nanoseconds
from localmla.server.apis.ollama.request import (
    ChatRequest,
    EmbedRequest,
    GenerateRequest,
    OldEmbedRequest,
    ShowRequest,
    Writing,
)
from localmla.server.apis.retrieval import truncation_mark
from localmla.server.apis.writer import json_response
from localmla.server.desk import Desk
from localmla.server.errors import ApiError
from localmla.server.names import Model

OLLAMA_VERSION = "0.33.0"  # whose API this follows. Clients choose what to ask for by it
_CHANGING_ROUTES = ("pull", "push", "create", "copy", "delete")


def add_ollama_routes(app: FastAPI, desk: Desk) -> None:
    async def write(body: Writing, writer: type[OllamaWriter]) -> Response:
        # Clients match a reply to their request by the very name that they have sent.
        if not body.is_empty:
            return desk.generate(body, lambda name: writer(body.model or name), body.keep_s)
        if body.keep_s == 0:
            model = await unload(body.model)
        else:
            model = desk.names.find(body.model)
            async with desk.pool.use(model, is_chat=not model.kind, keep_s=body.keep_s):
                pass
        reason = "unload" if body.keep_s == 0 else "load"
        return json_response(writer(body.model or model.name).without_reply(reason))

    async def unload(name: str) -> Model:
        """A name in `/api/ps` comes first: by now it may mean another model, or none at all."""
        loaded, wanted = (each.model for each in desk.pool.loaded), models.tagged(name.lower())
        named = [model for model in loaded if models.tagged(model.name.lower()) == wanted]
        for model in named or [desk.names.find(name)]:
            await desk.pool.unload(model)
        return model

    @app.post("/api/chat")
    async def ollama_chat(body: ChatRequest) -> Response:
        return await write(body, ChatWriter)

    @app.post("/api/generate")
    async def ollama_generate(body: GenerateRequest) -> Response:
        return await write(body, GenerateWriter)

    @app.post("/api/embed")
    async def ollama_embed(body: EmbedRequest, http: Request) -> Response:
        if body.keep_s == 0 and not body.input:
            model = await unload(body.model)
            return json_response({"model": body.model or model.name, "embeddings": []})
        done = await desk.retrieve(http, body.model, body.to_request(), body.keep_s)
        reply = {
            "model": body.model or done.model.name,
            "embeddings": done.result.vectors,
            "total_duration": nanoseconds(done.total_s),
            "load_duration": nanoseconds(done.load_s),
            "prompt_eval_count": done.result.tokens,
        }
        return json_response(reply | truncation_mark(done.result))

    @app.post("/api/embeddings")
    async def ollama_embed_one(body: OldEmbedRequest, http: Request) -> Response:
        result = (await desk.retrieve(http, body.model, body.to_request(), body.keep_s)).result
        vector = result.vectors[0] if result.vectors else []
        return json_response({"embedding": vector} | truncation_mark(result))

    @app.get("/api/tags")
    async def ollama_tags() -> dict[str, Any]:
        listed = desk.names.listed()
        cards = (models.listing(models.tagged(name, listed), one) for name, one in listed.items())
        return {"models": await asyncio.to_thread(list, cards)}

    @app.get("/api/ps")
    async def ollama_ps() -> dict[str, Any]:
        return {"models": await asyncio.to_thread(list, map(models.process, desk.pool.loaded))}

    @app.post("/api/show")
    async def ollama_show(body: ShowRequest) -> dict[str, Any]:
        model = desk.names.find(body.model or body.name)
        return await asyncio.to_thread(models.description, model, desk.context_of(model))

    @app.get("/api/version")
    async def ollama_version() -> dict[str, str]:
        return {"version": OLLAMA_VERSION}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def heartbeat() -> Response:
        return PlainTextResponse("localmla is running")

    for name in _CHANGING_ROUTES:
        app.add_route(f"/api/{name}", _refuse_change, ["POST", "DELETE"], include_in_schema=False)


async def _refuse_change(_: Request) -> Response:
    raise ApiError(
        403,
        "No request downloads, changes or removes a model. Use `localmla pull` or `localmla rm` "
        "on the server's machine.",
        reason="no request may change the installed models",
    )
