"""Whether a grammar changes a reply that was right without it. It fails if one does.

python -m benchmarks.fidelity [MODEL] [--threads N] [--verbose]

Each prompt is answered greedily twice, from the same tokens: freely, and under its grammar. The two
are comparable if the free reply is finished and valid, with required properties in order.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from benchmarks import fidelity_cases
from localmla.chat.generation import merged
from localmla.chat.processor import ChatProcessor
from localmla.chat.request import GenerationRequest
from localmla.chat.updates import Arguments, CallStart, Text
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.errors import InputError
from localmla.reporting import Reporter
from localmla.store.install import locate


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-moe-1b")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--verbose", action="store_true", help="show each reply")
    arguments = parser.parse_args()
    model = Model(locate(arguments.model, Reporter(), lambda cost: None), arguments.threads)
    changed = 0
    for kind, requests in (("JSON", fidelity_cases.answers()), ("Calls", fidelity_cases.calls())):
        counts: Counter[str] = Counter()
        for request in requests:
            free, held = model.reply(request, free=True), model.reply(request)
            is_comparable, is_same = is_valid(request, free), free.tokens == held.tokens
            counts.update(prompts=1, comparable=is_comparable, same=is_comparable and is_same)
            counts.update({"valid under the grammar": is_valid(request, held)})
            if arguments.verbose or (is_comparable and not is_same):
                print(f"{request.messages[-1].content} (comparable: {is_comparable})", flush=True)
                for reply in [free] if is_same else [free, held]:
                    print(f"  {model.processor.encoder.tokenizer.decode(reply.tokens)!r}")
        print(f"{kind}: " + ", ".join(f"{count:d} {what}" for what, count in counts.items()))
        changed += counts["comparable"] - counts["same"]
    if changed:
        raise SystemExit(f"The grammar changed {changed} replies that were valid without it.")


if __name__ == "__main__":
    main()
