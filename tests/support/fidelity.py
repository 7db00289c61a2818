"""Answers a request with and without its grammar, and judges the reply."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from localmla.chat.generation import merged
from localmla.chat.processor import ChatProcessor
from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Arguments, CallStart, Text
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.errors import InputError
from localmla.reporting import Reporter


class Reply(NamedTuple):
    tokens: list[int]
    text: str
    calls: list[tuple[str, str]]
    is_whole: bool  # whether it ended of itself, with no error


class Model:
    def __init__(self, folder: Path, threads: int | None = None) -> None:
        options = Options("cpu", threads, context=1024, speculate="off")
        self.engine = start_engine(Checkpoint(folder), options, Reporter())
        self.processor = ChatProcessor(folder, self.engine.architecture)

    def reply(self, request: GenerationRequest, free: bool = False) -> Reply:
        generation = self.processor.prepare(request, self.engine.plan.context)
        if free:
            generation.engine_request = replace(generation.engine_request, grammar=None)
        updates = generation.begin(self.engine)
        try:
            while not generation.sequence.ended:
                self.engine.step()
                updates += generation.read(self.engine)
        except InputError:  # it breaks its schema
            is_whole = False
        else:
            is_whole = updates[-1].reason != "length"
        pieces = list(merged(updates))
        names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
        arguments = [piece.text for piece in pieces if isinstance(piece, Arguments)]
        text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
        return Reply(
            list(generation.sequence.output), text, [*zip(names, arguments, strict=False)], is_whole
        )


def is_valid(request: GenerationRequest, reply: Reply) -> bool:
    """Judged by plain jsonschema, and by nothing that the grammars are made with."""
    schemas = {tool.name: tool.parameters for tool in request.tools}
    try:
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), schemas[name])
        if request.schema is not None:
            jsonschema.validate(value := json.loads(reply.text), request.schema)
            return reply.is_whole and is_in_order(value, request.schema, request.schema)
    except (ValueError, KeyError, jsonschema.ValidationError):
        return False
    return reply.is_whole and bool(reply.calls) and not (request.must_call and reply.text.strip())


def is_in_order(value: Any, schema: Any, root: Any) -> bool:
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if isinstance(value, list):
        return all(is_in_order(item, schema.get("items", {}), root) for item in value)
    if not isinstance(value, dict):
        return True
    properties, required = schema.get("properties", {}), schema.get("required", ())
    written, wanted = ([key for key in keys if key in required] for keys in (value, properties))
    inner = (is_in_order(each, properties.get(key, {}), root) for key, each in value.items())
    return written == wanted and all(inner)
