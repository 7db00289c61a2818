"""Takes the whole of real Granite through the GPU, and fails on a wrong result.

python -m benchmarks.granite --reference FILE [--prose FILE] [--device cpu] [MODEL]

The reference holds six passages, and the original's likeliest tokens on them by transformers in
fp32. If it is missing, it is made from the hub's weights and `--prose`. With it and a folder as the
MODEL, nothing needs the network.
"""

import argparse
import contextlib
import difflib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.tasks import FILE, TASKS
from localmla.api.writing import events_of
from localmla.chat.encoder import Encoder
from localmla.chat.processor import ChatProcessor
from localmla.chat.request import ChatMessage, GenerationRequest
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from localmla.store.install import locate
from tests.support.serving import Client, serving

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE_TOKENS, SCORED, LIKELIEST = 512, slice(256, None), 256
MOST_KL = 0.06  # int4 itself accounts for about 0.045
MOST_KL_SPREAD = 0.005  # between prefill, decode and the placements
NEAR_TIE = 0.5  # in logits; draft tokens change a GPU's rounding, which can flip so close a choice
LONG_PROMPT_TOKENS, REPLY_TOKENS, ROUNDS = 18_000, 300, 5
CAPITALS = {
    "France": "Paris",
    "Spain": "Madrid",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Japan": "Tokyo",
    "China": "Beijing",
    "Egypt": "Cairo",
    "Russia": "Moscow",
    "Greece": "Athens",
    "Portugal": "Lisbon",
    "Poland": "Warsaw",
    "Austria": "Vienna",
    "Norway": "Oslo",
    "Ireland": "Dublin",
    "Kenya": "Nairobi",
    "Peru": "Lima",
}


class Check(NamedTuple):
    name: str
    result: str
    passed: bool


def write_reference(path: Path, prose: Path) -> None:
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    from benchmarks.mixed_text import parts_of_texts

    folder = Path(snapshot_download(REPOSITORY))
    parts = parts_of_texts(prose, Encoder(folder))[::2]
    passages = torch.tensor([part[:PASSAGE_TOKENS] for part in parts])
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.cat([original(passage[None]).logits[:, SCORED] for passage in passages])
    logprobs, tokens = logits.log_softmax(-1).topk(LIKELIEST)
    save_file({"passages": passages, "tokens": tokens.int(), "logprobs": logprobs}, path)


def divergence(engine: Engine, reference: dict[str, Tensor], prompt_tokens: int | None) -> float:
    """The mean KL on the passages' second halves. Tokens after `prompt_tokens` run in decode."""
    passages, original = reference["passages"].tolist(), reference["logprobs"]
    logits = torch.stack([engine.logits(passage, prompt_tokens)[SCORED] for passage in passages])
    ours = logits.log_softmax(-1).gather(-1, reference["tokens"].long())
    return float((original.exp() * (original - ours)).sum(-1).mean())


def check_engine(folder: Path, reference: dict[str, Tensor], device: str) -> Iterator[Check]:
    placements = {"all in VRAM": None, "a quarter of the experts in VRAM": 0.25}
    divergences = []
    for name, share in placements.items() if device == "cuda" else [("on the CPU", None)]:
        options = Options(device, context=2048, experts_in_vram=share, keeps_history=False)
        with contextlib.closing(start_engine(Checkpoint(folder), options, Reporter())) as engine:
            assert engine.plan.caches_experts == bool(share)
            both = [divergence(engine, reference, prompt) for prompt in (None, SCORED.start)]
            divergences += both
            spread = max(divergences) - min(divergences)
            passed = all(0 < kl < MOST_KL for kl in both) and spread < MOST_KL_SPREAD
            yield Check(f"KL in prefill and decode, {name}", "{:.4f}, {:.4f}".format(*both), passed)
            yield check_speculation(f"An edit without and with speculation, {name}", engine, folder)


def check_speculation(name: str, engine: Engine, folder: Path) -> Check:
    question, limit = TASKS["repeating a file"]
    request = GenerationRequest(
        messages=[ChatMessage("user", question)], max_tokens=limit, sampling={"temperature": 0}
    )
    processor = ChatProcessor(folder, engine.architecture)
    plain, drafted = processor.prepare(request), processor.prepare(request)
    # Both engines use one runner's caches, of which `engine` has no prefix of this prompt.
    replies = [list(events_of(Engine(engine.runner), plain)), list(events_of(engine, drafted))]
    texts = ["".join(event.text for event in events) for events in replies]
    prompt, output = list(drafted.engine_request.prompt), drafted.sequence.output
    logits = engine.logits(prompt + output[:-1], len(prompt))[len(prompt) - 1 :]
    shortfall = (logits.amax(1) - logits[range(len(output)), output]).max()
    likeness = min(difflib.SequenceMatcher(None, FILE, text, False).ratio() for text in texts)
    slow, fast = (events[-1] for events in replies)
    result = (
        f"{slow.decode_tps:.0f} and {fast.decode_tps:.0f} tokens/s, {fast.accepted_tokens} of "
        f"{fast.drafted_tokens} drafts accepted, {'the same' if len(set(texts)) == 1 else 'other'} "
        f"text, {likeness:.0%} like the file"
    )
    speculated = fast.accepted_tokens > fast.completion_tokens / 2
    return Check(name, result, speculated and shortfall < NEAR_TIE and likeness > 0.9)


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    seconds: float  # from the request to the end

    @property
    def tps(self) -> float:
        return self.tokens / self.seconds


def ask_port(client: Client, question: str, **fields: Any) -> Reply:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **fields}
    start_s = time.perf_counter()
    answer = client.json("/v1/chat/completions", body)
    counts = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
    return Reply(answer["choices"][0]["message"]["content"], *counts, time.perf_counter() - start_s)


def check_long_prompt(client: Client, encoder: Encoder) -> Check:
    chance, lines, tokens = random.Random(0), [], 0
    while tokens < LONG_PROMPT_TOKENS:
        town, weather = chance.choice([*CAPITALS.values()]), chance.choice(["rain", "sun", "fog"])
        lines.append(f"On day {len(lines) + 1} the diary reports {weather} in {town}.\n")
        tokens += len(encoder.tokenizer.encode(lines[-1]))
    lines.insert(len(lines) // 2, "The secret code of the harbour master is 73914.\n")
    question = "".join(lines) + "\nWhat is the secret code of the harbour master?"
    reply = ask_port(client, question, max_tokens=40)
    passed = "73914" in reply.text and reply.prompt_tokens >= LONG_PROMPT_TOKENS
    result = f"{reply.prompt_tokens:,} tokens in {reply.seconds:.2f} s: {reply.text!r}"
    return Check("A fact in the middle of a long prompt", result, passed)


def check_schema(client: Client) -> Check:
    cities = {"type": "array", "items": {"type": "string"}, "minItems": 4, "maxItems": 4}
    schema = {"type": "object", "properties": {"cities": cities}, "required": ["cities"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "cities", "schema": schema}}
    question = "Give four cities in Spain, as JSON."
    reply = ask_port(client, question, response_format=wanted, max_tokens=200)
    found = json.loads(reply.text)["cities"]
    passed = len(set(found)) == 4 and {"Madrid", "Barcelona"} <= set(found)
    return Check("A schema", f"{reply.tokens} tokens in {reply.seconds:.2f} s: {found}", passed)


def ask_about(client: Client, country: str, round_number: int) -> Reply:
    """The number keeps the prompt out of the prefix cache."""
    question = f"{round_number}. Name the capital of {country}, then describe that city at length."
    return ask_port(client, question, max_tokens=REPLY_TOKENS)


def compared(pairs: list[tuple[float, float]]) -> str:
    ours, other = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    spread = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"{ours:.0f} and {other:.0f} tokens/s, {spread}"


def check_long_schema(client: Client) -> Check:
    fields = {"name": {"type": "string"}, "year": {"type": "integer"}, "work": {"type": "string"}}
    person = {"type": "object", "properties": fields, "required": [*fields]}
    person["additionalProperties"] = False
    schema = {"type": "array", "items": person, "minItems": 8, "maxItems": 8}
    wanted = {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
    pairs, passed = [], True
    for number, country in zip(range(ROUNDS), CAPITALS, strict=False):
        question = f"List eight famous people of {country} as JSON, with name, year and work."
        bound = ask_port(client, question, response_format=wanted, max_tokens=4 * REPLY_TOKENS)
        passed &= [[*each] for each in json.loads(bound.text)] == [[*fields]] * 8
        pairs.append((bound.tps, ask_about(client, country, number).tps))
    return Check("A reply under a schema, and a free one", compared(pairs), passed)


def check_clients(client: Client) -> Check:
    pairs, passed = [], True
    for number in range(ROUNDS, 3 * ROUNDS, 2):
        start_s = time.perf_counter()
        with ThreadPoolExecutor(len(CAPITALS)) as clients:
            replies = list(clients.map(partial(ask_about, client, round_number=number), CAPITALS))
        seconds, tokens = time.perf_counter() - start_s, [reply.tokens for reply in replies]
        passed &= all(city in r.text for city, r in zip(CAPITALS.values(), replies, strict=True))
        passed &= statistics.median(tokens) > 50
        pairs.append((sum(tokens) / seconds, ask_about(client, "France", number + 1).tps))
    return Check(f"{len(CAPITALS)} clients in all, and one", compared(pairs), passed)


def check_port(folder: Path, device: str) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as home:  # so that no prefix comes from an earlier run
        variables = {**os.environ, "LOCALMLA_HOME": home}
        with serving(folder, "--device", device, "--context", "32k", variables=variables) as server:
            ask_port(server, "Hello", max_tokens=1)  # waits for the model
            yield check_long_prompt(server, Encoder(folder))
            yield check_schema(server)
            yield check_long_schema(server)
            yield check_clients(server)
            server.process.terminate()
            server.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=REPOSITORY)
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--prose", type=Path, help="English text, such as WikiText-2")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    if not arguments.reference.exists():
        if not arguments.prose:
            parser.error("there is no reference yet, and making one needs --prose")
        write_reference(arguments.reference, arguments.prose)
    folder, failed = locate(arguments.model, Reporter(), lambda _: None), []
    print("| Check | Result | |", flush=True)
    for checks in (
        check_engine(folder, load_file(arguments.reference), arguments.device),
        check_port(folder, arguments.device),
    ):
        for name, result, passed in checks:
            print(f"| {name} | {result} | {'right' if passed else 'WRONG'} |", flush=True)
            failed += [] if passed else [name]
    if failed:
        sys.exit(f"Wrong: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
