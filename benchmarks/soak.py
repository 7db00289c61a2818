"""A mixed load on every API, with clients that leave at random. It fails unless all ends well.

python -m benchmarks.soak MODEL [--minutes 15] [flags of `localmla serve`]

The context is small, so that sequences wait and are preempted and the prefix cache is soon full.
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
from tests.support.agent_requests import claude_code, codex, instructions
from tests.support.serving import Server, serving

CLIENTS, CONTEXT, LEAVING_SHARE = 12, 2048, 0.3
MOST_GROWTH = 0.02  # of memory, from the second quarter of the run to the last
_STORY = {"role": "user", "content": "Write a very long story."}  # its replies outgrow the cache
_PROBE = {"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}


def draw_request(dice: random.Random) -> tuple[str, dict[str, Any]]:
    rules, limit = dice.choice([0, 0, 2, 8, 24]), dice.choice([1, 8, 32, 96, 192])
    text = f"{dice.randrange(6)}. {instructions(rules)}\nTell me about a {dice.choice(TOPICS)}."
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": dice.choice(SCHEMAS)}}
    scored = {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}
    route, body = dice.choice(
        [
            ("chat/completions", chat),
            ("chat/completions", {**chat, "n": 3, "stop": ["\n\n"], "logprobs": True}),
            ("chat/completions", {**chat, "response_format": shape}),
            ("completions", {"prompt": text, "max_tokens": limit}),
            ("completions", scored),
            ("chat/completions", {"messages": [_STORY], "max_tokens": 2 * limit, "n": 6}),
            ("messages", {**claude_code(rules), "max_tokens": limit}),
            (
                "messages",
                {**claude_code(rules), "max_tokens": limit, "tool_choice": {"type": "any"}},
            ),
            ("responses", {**codex(rules), "max_output_tokens": limit}),
        ]
    )
    sampling = {"temperature": dice.choice([0, 0.8]), "seed": dice.randrange(1000)}
    return f"/v1/{route}", {**body, **sampling, "stream": dice.random() < 0.6}


def use(server: Server, seed: int, end_s: float) -> Counter[str]:
    dice, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end_s:
        route, body = draw_request(dice)
        with server.sent(route, body) as connection:
            if dice.random() < LEAVING_SHARE:
                time.sleep(dice.choice([0, 0.05, 1, 10]) * dice.random())
                outcomes["left"] += 1
                continue
            with connection.getresponse() as response:
                text = response.read().decode()
        if response.status == 200 and _is_whole(text, body["stream"]):
            outcomes["finished"] += 1
        else:
            outcomes["failed"] += 1
            print(route, response.status, text[-500:], flush=True)
    return outcomes


def _is_whole(text: str, streams: bool) -> bool:
    if not streams:
        return bool(json.loads(text)["usage"])
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    last_types = ("message_stop", "response.completed", "response.incomplete")
    ends = text.endswith("data: [DONE]\n\n") or events[-1].get("type") in last_types
    return ends and not any(event.get("error") for event in events)


def pages(server: Server) -> dict[str, int]:
    metrics = server.metrics()
    return {s: int(metrics[f'kv_pages{{state="{s}"}}']) for s in ("free", "cached", "used")}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=15)
    arguments, flags = parser.parse_known_args()
    with serving(arguments.model, "--alias", "*", "--context", CONTEXT, *flags) as server:
        parent = psutil.Process(server.process.pid)
        processes = {"server": parent, "worker": parent.children()[0]}
        pages_before, answer = pages(server), server.json("/v1/completions", _PROBE)["choices"]
        resident: dict[str, list[int]] = {name: [] for name in processes}
        end_s = time.monotonic() + 60 * arguments.minutes
        with ThreadPoolExecutor(CLIENTS) as pool:
            users = [pool.submit(use, server, seed, end_s) for seed in range(CLIENTS)]
            while wait(users, timeout=1).not_done:
                for name, process in processes.items():
                    resident[name].append(process.memory_info().rss)
        outcomes = sum((user.result() for user in users), Counter[str]())
        time.sleep(2)  # for the last client's leaving to be seen
        pages_after, preemptions = pages(server), server.metrics()["preemptions_total"]
        checks = {
            "no request fails": outcomes["finished"] and not outcomes["failed"],
            "no traceback is logged": "Traceback" not in server.log.read_text(),
            "every page is free or cached": pages_after["free"] + pages_after["cached"]
            == pages_before["free"],
            "a greedy reply is as it was": server.json("/v1/completions", _PROBE)["choices"]
            == answer,
        }
    print(f"Requests: {dict(outcomes)}. Preemptions: {preemptions:.0f}. Pages: {pages_after}.")
    for name, sizes in resident.items():
        step = len(sizes) // 4
        quarters = [statistics.median(sizes[n * step : (n + 1) * step]) for n in range(4)]
        print(f"The {name}'s MiB, by quarter:", *(f"{size / 2**20:.1f}" for size in quarters))
        checks[f"the {name}'s memory is flat"] = quarters[3] <= quarters[1] * (1 + MOST_GROWTH)
    if broken := [claim for claim, holds in checks.items() if not holds]:
        raise SystemExit(f"It is not true that {', or that '.join(broken)}.")


if __name__ == "__main__":
    main()
