"""Times localmla's port beside vLLM's, which serves an export of the same model.

python -m benchmarks.vllm_peer MODEL [--ask] [--rounds N] [ARGUMENTS FOR VLLM]

The MODEL `random-v2-lite` is written for the run. With `--ask`, both must answer rightly.
"""

import argparse
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving import chat, random_v2_lite, report
from tests.support.serving import Client, Server, serving

CONTEXT, PROMPT_TOKENS, TOKENS, CLIENTS = 8192, 4096, 256, 16
_ORDINARY_TOKENS = range(300, 30000)  # of both models: none is a control token


def name_of(server: Server) -> str:
    """Waits until the server is up. vLLM takes minutes to compile."""
    while server.process.poll() is None:
        with contextlib.suppress(ConnectionError):
            return server.json("/v1/models")["data"][0]["id"]
        time.sleep(0.5)
    raise SystemExit(server.log.read_text())


def complete_s(client: Client, name: str, prompt_tokens: int, tokens: int) -> float:
    """Each prompt is new, so no cache helps. The tokens that could end a reply are ruled out."""
    body = {
        "model": name,
        "prompt": random.choices(_ORDINARY_TOKENS, k=prompt_tokens),
        "max_tokens": tokens,
        "temperature": 1.0,
        "logit_bias": dict.fromkeys(map(str, (0, 1, 2, *range(256, 261))), -100),
    }
    start_s = time.perf_counter()
    usage = client.json("/v1/completions", body)["usage"]
    if usage["completion_tokens"] != tokens:
        raise SystemExit(f"A reply ended after {usage['completion_tokens']} of {tokens} tokens.")
    return time.perf_counter() - start_s


def speeds(client: Client, name: str) -> dict[str, float]:
    first_s, whole_s = (complete_s(client, name, 32, tokens) for tokens in (1, 1 + TOKENS))
    prefill_s = complete_s(client, name, PROMPT_TOKENS, 1)
    start_s = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda _: complete_s(client, name, 32, TOKENS), range(CLIENTS)))
    return {
        "Decode": TOKENS / (whole_s - first_s),
        f"Prefill of {PROMPT_TOKENS}": PROMPT_TOKENS / prefill_s,
        f"{CLIENTS} clients in all": CLIENTS * TOKENS / (time.perf_counter() - start_s),
    }


def time_both(ports: list[tuple[Server, str]], rounds: int) -> None:
    _, *runs = ([speeds(*port) for port in ports] for _ in range(rounds + 1))  # the first warms up
    for work in runs[0][0]:
        report(work, "tokens/s", [(ours[work], theirs[work]) for ours, theirs in runs])


def ask(client: Client, name: str) -> None:
    question = "What is the capital of France? Answer in one sentence."
    print(text := chat(client, question, model=name, temperature=0, max_tokens=32).text)
    if "Paris" not in text:
        raise SystemExit("That answer is wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ask", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, further = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        is_random = arguments.model == "random-v2-lite"
        model = stack.enter_context(random_v2_lite()) if is_random else arguments.model
        ours = "--speculate", "off"
        theirs = "--engine", "vllm", "--max-num-seqs", CLIENTS, *further
        servers = [
            stack.enter_context(serving(model, "--context", CONTEXT, *flags))
            for flags in (ours, theirs)
        ]
        ports = [(server, name_of(server)) for server in servers]
        for port in ports if arguments.ask else ():
            ask(*port)
        time_both(ports, arguments.rounds)


if __name__ == "__main__":
    main()
