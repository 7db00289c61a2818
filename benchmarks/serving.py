"""Speed over a real socket. Each ratio is the median of rounds in which its two sides alternate.

python -m benchmarks.serving MODEL [stream] [turns] [agents] [clients] [schemas] [--rounds N]

The MODEL `random-v2-lite` is written for the run. Only `schemas` needs a package: jsonschema.
Speculation is off, as in `bench`. `agents` repeats its prompts, so it wants an empty prefix cache.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support import agent_requests
from tests.support.serving import LOCALMLA, Client, serving

EVERY_KNOB = {  # as in `localmla bench`
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
}
TOPICS = "ferry baker comet violin glacier spider library desert robot orchard".split()  # noqa: SIM905


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    _object(name=_TEXT, age=_COUNT, alive={"type": "boolean"}),
    _object(title=_TEXT, tags={"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 4}),
    _object(mood={"enum": ["calm", "wild", "sad"]}, code={**_TEXT, "pattern": "^[A-Z]{3}-[0-9]+$"}),
    _object(owner=_object(name=_TEXT, born={**_TEXT, "format": "date"}), price={"type": "number"}),
    _object(note={"anyOf": [{**_TEXT, "maxLength": 60}, {"type": "null"}]}, rank=_COUNT),
]


@dataclass
class Timed:
    text: str
    finish_reason: str
    usage: dict[str, Any]
    first_s: float  # from the request to its first text
    decode_s: float  # from there to the end

    @property
    def tokens(self) -> int:
        return self.usage["completion_tokens"]


def chat(client: Client, *turns: str, **fields: Any) -> Timed:
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    body = {"messages": messages, "stream_options": {"include_usage": True}, **EVERY_KNOB, **fields}
    text, reason, first_s, start_s = "", "", 0.0, time.perf_counter()
    for chunk in client.stream("/v1/chat/completions", body):
        for choice in chunk["choices"]:
            text += choice["delta"].get("content") or ""
            reason = choice["finish_reason"] or reason
            first_s = first_s or (time.perf_counter() - start_s if text else 0.0)
    return Timed(text, reason, chunk["usage"], first_s, time.perf_counter() - start_s - first_s)


def story(client: Client, number: int, tokens: int) -> Timed:
    prompt = f"Write a very long story about a {TOPICS[number % len(TOPICS)]}."
    return chat(client, prompt, max_tokens=tokens, seed=number)


def decode_tps(*replies: Timed) -> float:
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.decode_s for reply in replies)


def report(what: str, unit: str, pairs: list[tuple[float, float]]) -> None:
    ours, other = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {what} | {ours:.5g} against {other:.5g} {unit} | {spread} |", flush=True)


def stream(client: Client, model: str, rounds: int) -> None:
    pairs = []
    for number in range(rounds):
        replies = [story(client, 3 * number + repeat, 129) for repeat in range(3)]
        depth = str(replies[0].usage["prompt_tokens"])
        sizes = ["--prompt-tokens", "16", "--tokens", "128", "--depth", depth]
        bench = subprocess.check_output([*LOCALMLA, "bench", model, *sizes, "--json"])
        pairs.append((statistics.median(map(decode_tps, replies)), json.loads(bench)["decode_tps"]))
    report("One stream, and `bench`", "tokens/s", pairs)


def turns(client: Client, _: str, rounds: int) -> None:
    pairs = []
    for _round in range(rounds):
        notes = f"{random.random()}\n{agent_requests.instructions(100)}\nSum these rules up."
        first = chat(client, notes, max_tokens=32)
        second = chat(client, notes, first.text, "Which rule matters most?", max_tokens=8)
        pairs.append((first.first_s, second.first_s))
    report(f"First token: turn one of {first.usage['prompt_tokens']} tokens, and two", "s", pairs)


def agents(client: Client, _: str, _rounds: int) -> None:
    forced = {"max_tokens": 64, "tool_choice": {"type": "any"}}
    first = client.json("/v1/messages", agent_requests.claude_code(100) | forced)
    second = client.json("/v1/messages", agent_requests.claude_code(100, first["content"]) | forced)
    sent = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    reused = second["usage"]["cache_read_input_tokens"]
    report("Claude Code: reused in turn two, and turn one's prompt", "tokens", [(reused, sent)])

    forced = {"max_output_tokens": 64, "tool_choice": "required"}
    first = client.json("/v1/responses", agent_requests.codex(100) | forced)
    second = client.json("/v1/responses", agent_requests.codex(100, first["output"]) | forced)
    sent = first["usage"]["input_tokens"]
    reused = second["usage"]["input_tokens_details"]["cached_tokens"]
    report("Codex: reused in turn two, and turn one's prompt", "tokens", [(reused, sent)])


def clients(client: Client, _: str, rounds: int) -> None:
    def total_tps(count: int) -> float:
        """With the time that the prompts take."""
        start_s = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            replies = list(pool.map(lambda number: story(client, number, 128), range(count)))
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - start_s)

    report(
        "Eight clients, and one", "tokens/s", [(total_tps(8), total_tps(1)) for _ in range(rounds)]
    )


def schemas(client: Client, _: str, _rounds: int) -> None:
    import jsonschema

    bound, free, valid, cut = [], [], 0, 0
    while len(bound) < 100:
        number = len(bound) + cut
        schema = SCHEMAS[number % len(SCHEMAS)]
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        prompt = f"Describe a {TOPICS[number // len(SCHEMAS) % len(TOPICS)]} in JSON."
        reply = chat(client, prompt, max_tokens=200, seed=number, response_format=shape)
        if reply.finish_reason != "stop":
            if (cut := cut + 1) > 100:
                raise SystemExit("Most replies do not finish.")
            continue
        checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        valid += checker.is_valid(json.loads(reply.text))
        bound.append(reply)
        free.append(chat(client, prompt, max_tokens=reply.tokens, seed=number))
    what = f"Under a schema ({valid} of 100 valid; {cut} more were cut), and free"
    report(
        what, "tokens/s", [(decode_tps(*bound[n::4]), decode_tps(*free[n::4])) for n in range(4)]
    )


@contextlib.contextmanager
def random_v2_lite() -> Iterator[str]:
    """With a word for every token, so that each is sent as it would be from a real model."""
    from benchmarks.startup import write_v2_lite
    from tests.support.published import SHAPES

    with tempfile.TemporaryDirectory() as folder:
        write_v2_lite(Path(folder))
        path = Path(folder, "tokenizer.json")
        tokenizer = json.loads(path.read_text())
        words = tokenizer["model"]["vocab"]
        words.update({token["content"]: token["id"] for token in tokenizer["added_tokens"]})
        words.update({f"Ġw{n}": n for n in range(len(words), SHAPES["v2-lite"]["vocab_size"])})
        path.write_text(json.dumps(tokenizer))
        yield folder


def main() -> None:
    parts = {part.__name__: part for part in (stream, turns, agents, clients, schemas)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    chosen = [parts[name] for name in arguments.parts]
    is_random = arguments.model == "random-v2-lite"
    with (
        random_v2_lite() if is_random else contextlib.nullcontext(arguments.model) as model,
        serving(model, "--alias", "*", "--speculate", "off") as server,
    ):
        story(server, 0, 16)
        for part in chosen:
            part(server, model, arguments.rounds)


if __name__ == "__main__":
    main()
