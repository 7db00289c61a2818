"""A mixed load on every API, with clients that leave at random. It fails unless all ends well.

python -m benchmarks.soak MODEL SECOND [--embedder NAME] [--minutes 15] [flags of `localmla serve`]

MODEL must have tokens for fill-in-the-middle. SECOND, an installed model, gets completions.
The context is small, so that sequences wait and are preempted and the prefix cache is full.
Most clients rest in every other half minute, since only a few replies at a time get draft tokens.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import psutil

from benchmarks.serving import SCHEMAS, TOPICS
from localmla.engine.cache.disk.store import Store
from tests.support.agent_requests import claude_code, codex, instructions
from tests.support.serving import Server, serving

CLIENTS, CONTEXT, LEAVING_SHARE = 12, 2048, 0.3
RESTLESS_CLIENTS, WAVE_S = 3, 30
MOST_GROWTH = 0.02  # of memory, from the second quarter of the run to the last
_STORY = {"role": "user", "content": "Write a very long story."}  # its replies outgrow the cache
_PROBE = {"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}


def draw_request(
    dice: random.Random, second: str, embedder: str | None
) -> tuple[str, dict[str, Any]]:
    rules, limit = dice.choice([0, 0, 2, 8, 24]), dice.choice([1, 8, 32, 96, 192])
    text = f"{dice.randrange(6)}. {instructions(rules)}\nTell me about a {dice.choice(TOPICS)}."
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": dice.choice(SCHEMAS)}}
    scored = {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}
    gap = {"input_prefix": text, "input_suffix": "\nThe end.", "n_predict": limit}
    completion = {"model": second, "prompt": text, "max_tokens": limit}
    embedding = {"model": embedder, "input": text.split("\n"), "truncate": True}
    route, body = dice.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", {**chat, "n": 3, "stop": ["\n\n"], "logprobs": True}),
            ("/v1/chat/completions", {**chat, "response_format": shape}),
            ("/v1/completions", {"prompt": text, "max_tokens": limit}),
            ("/v1/completions", scored),
            ("/v1/chat/completions", {"messages": [_STORY], "max_tokens": 2 * limit, "n": 6}),
            ("/v1/messages", {**claude_code(rules), "max_tokens": limit}),
            (
                "/v1/messages",
                {**claude_code(rules), "max_tokens": limit, "tool_choice": {"type": "any"}},
            ),
            ("/v1/responses", {**codex(rules), "max_output_tokens": limit}),
            ("/api/chat", {**chat, "regex": "[A-Za-z ,]+[.]"}),
            ("/infill", gap),
            ("/v1/completions", completion),
            ("/api/generate", {**completion, "raw": True}),
            ("/api/generate", completion),
            *[("/v1/embeddings", embedding)] * (2 if embedder else 0),
        ]
    )
    sampling = {"temperature": dice.choice([0, 0.8]), "seed": dice.randrange(1000)}
    streams = dice.random() < 0.6 and body is not embedding
    return route, {**body, **sampling, "stream": streams}


def use(server: Server, seed: int, end_s: float, second: str, embedder: str | None) -> Counter[str]:
    dice, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end_s:
        if seed >= RESTLESS_CLIENTS and (end_s - time.monotonic()) // WAVE_S % 2:
            time.sleep(1)
            continue
        route, body = draw_request(dice, second, embedder)
        with server.sent(route, body) as connection:
            if dice.random() < LEAVING_SHARE:
                time.sleep(dice.choice([0, 0.05, 1, 10]) * dice.random())
                outcomes["left"] += 1
                continue
            with connection.getresponse() as response:
                text = response.read().decode()
        if response.status == 200 and _is_whole(text):
            outcomes["finished"] += 1
        else:
            outcomes["failed"] += 1
            print(route, response.status, text[-500:], flush=True)
    return outcomes


def _is_whole(text: str) -> bool:
    if text.startswith("{"):  # a whole reply, or Ollama's lines
        last = json.loads(text.splitlines()[-1])
        return bool(last.get("usage") or last.get("done") or last.get("stop"))
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    last_types = ("message_stop", "response.completed", "response.incomplete")
    ends = text.endswith("data: [DONE]\n\n") or events[-1].get("type") in last_types
    return (ends or events[-1].get("stop")) and not any(event.get("error") for event in events)


def pages(server: Server) -> dict[str, int]:
    metrics = server.metrics()
    return {s: int(metrics[f'kv_pages{{state="{s}"}}']) for s in ("free", "cached", "used")}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("second")
    parser.add_argument("--embedder")
    parser.add_argument("--minutes", type=float, default=15)
    arguments, flags = parser.parse_known_args()
    others, saved_bytes = (arguments.second, arguments.embedder), Store().usage().size_bytes
    settings = ("--alias", "*", "--context", CONTEXT, "--speculate", "lookup")
    with serving(arguments.model, *settings, *flags) as server:
        for name in filter(None, others):
            server.json("/api/generate", {"model": name})
        parent, names = psutil.Process(server.process.pid), filter(None, (arguments.model, *others))
        workers = sorted(parent.children(), key=psutil.Process.create_time)
        processes = {"the server": parent, **dict(zip(names, workers, strict=True))}
        pages_before, answer = pages(server), server.json("/v1/completions", _PROBE)["choices"]
        for name in (arguments.model, arguments.second):  # a page takes RAM when first written
            filler = list(range(100, 100 + CONTEXT - 1))
            server.json("/v1/completions", {"model": name, "prompt": filler, "max_tokens": 1})
        resident: dict[str, list[int]] = {name: [] for name in processes}
        end_s = time.monotonic() + 60 * arguments.minutes
        with ThreadPoolExecutor(CLIENTS) as pool:
            users = [pool.submit(use, server, seed, end_s, *others) for seed in range(CLIENTS)]
            while wait(users, timeout=1).not_done:
                for name, process in processes.items():
                    resident[name].append(process.memory_info().rss)
        outcomes = sum((user.result() for user in users), Counter[str]())
        time.sleep(2)  # for the last client's leaving to be seen
        pages_after, metrics = pages(server), server.metrics()
        tokens = {k: int(metrics[f'tokens_total{{kind="{k}"}}']) for k in ("drafted", "accepted")}
        saved_bytes = Store().usage().size_bytes - saved_bytes
        checks = {
            "no request fails": outcomes["finished"] and not outcomes["failed"],
            "no traceback is logged": "Traceback" not in server.log.read_text(),
            "no model is loaded twice": server.log.read_text().count("Loaded") == len(workers),
            "draft tokens are accepted": tokens["accepted"],
            "the cache on disk grows": saved_bytes > 0,
            "every page is free or cached": pages_after["free"] + pages_after["cached"]
            == pages_before["free"],
            "a greedy reply is as it was": server.json("/v1/completions", _PROBE)["choices"]
            == answer,
        }
    print(f"Requests: {dict(outcomes)}. Preemptions: {metrics['preemptions_total']:.0f}.")
    print(f"Pages: {pages_after}. Tokens: {tokens}. Saved to disk: {saved_bytes / 2**20:.0f} MiB.")
    for name, sizes in resident.items():
        step = len(sizes) // 4
        quarters = [statistics.median(sizes[n * step : (n + 1) * step]) for n in range(4)]
        print(f"MiB of {name}, by quarter:", *(f"{size / 2**20:.1f}" for size in quarters))
        checks[f"the memory of {name} is flat"] = quarters[3] <= quarters[1] * (1 + MOST_GROWTH)
    if broken := [claim for claim, holds in checks.items() if not holds]:
        raise SystemExit(f"It is not true that {', or that '.join(broken)}.")


if __name__ == "__main__":
    main()
