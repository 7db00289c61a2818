"""Times decode after a short and a long prompt, and fails if an indexer leaves it too slow.

python -m benchmarks.depth [SHAPE[:LAYERS] ...] [--depths 4096 131072] [--breakdown]

The weights are random, in the published shapes, cut to some layers. The head is cut alike, so that
it hides no more of attention's cost than in the whole model. With `--experts`, each layer has
fewer to pick from, which shortens loading and leaves a step's work the same.
"""

import argparse
import contextlib
import random

import torch

from benchmarks.gpu import kernel_times
from localmla.bench.measure import FULL_SAMPLING
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.planner import CUDA_CONTEXT_BYTES
from localmla.engine.request import Request
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.published import SHAPES
from tests.support.shapes import random_model

# Each has its kinds of layer in about the published proportions.
LAYERS = {"qwen3.8-flash-next": 8, "v3.2": 3, "glm-5.2": 4, "v4-flash": 7, "glm-5.3-flash": 4}
LEAST_SHARE, TOKENS, SKIPPED = 0.7, 96, 16


def request_after(engine: Engine, depth: int) -> Request:
    tokens = random.Random(depth).choices(range(engine.architecture.vocabulary), k=depth + TOKENS)
    return Request(tokens[:depth], TOKENS, FULL_SAMPLING, forced_tokens=tokens[depth:])


def speeds(engine: Engine, depth: int) -> tuple[float, float]:
    """Of decode and of prefill, in tokens a second."""
    list(engine.events(sequence := engine.submit(request_after(engine, depth))))
    times_s = sequence.token_times_s[SKIPPED:]
    return (len(times_s) - 1) / (times_s[-1] - times_s[0]), sequence.summary("length").prefill_tps


def kept_share(shape: str, layers: int, options: argparse.Namespace) -> float:
    whole, on_gpu = SHAPES[shape], torch.cuda.is_available()
    changes = {key: options.experts for key in ("num_experts", "n_routed_experts") if key in whole}
    changes["vocab_size"] = whole["vocab_size"] * layers // whole["num_hidden_layers"] // 64 * 64
    settings = Options(context=max(options.depths) + TOKENS, max_sequences=1, speculate="off")
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    source = random_model(shape, layers, **changes)
    with contextlib.closing(start_engine(source, settings, Reporter())) as engine:
        found = [speeds(engine, depth) for depth in options.depths]
        decode, prefill = (" | ".join(f"{pair[n]:.0f}" for pair in found) for n in range(2))
        share, memory = found[-1][0] / found[0][0], "none"
        if on_gpu:
            planned = engine.plan.vram_bytes - CUDA_CONTEXT_BYTES
            memory = f"{torch.cuda.max_memory_reserved() / 2**30:.1f} of {planned / 2**30:.1f}"
        print(f"| {shape} | {layers} | {decode} | {share:.2f} | {prefill} | {memory} |", flush=True)
        if options.breakdown:  # the prompt is in the cache by now
            print("| Decode's kernel | Launches | us each | us a token |")
            print(kernel_times(engine, request_after(engine, options.depths[-1]), SKIPPED, 16))
    return share


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"such as {', '.join(LAYERS)}")
    parser.add_argument("--depths", type=int, nargs=2, default=[4096, 131072])
    parser.add_argument("--experts", type=int, default=32, help="in each layer")
    parser.add_argument("--breakdown", action="store_true", help="time each kernel, on a GPU")
    options, slow = parser.parse_args(), []
    decode, prefill = (" | ".join(f"{w} {n:,}" for n in options.depths) for w in ("After", "Of"))
    print(f"| Shape | Layers | Decode: {decode} | Kept | Prefill: {prefill} | GiB of VRAM |")
    for shape, _, layers in (each.partition(":") for each in options.shapes or LAYERS):
        if kept_share(shape, int(layers or LAYERS[shape]), options) < LEAST_SHARE:
            slow.append(shape)
    if slow:
        raise SystemExit(f"These keep less than {LEAST_SHARE} of their speed: {', '.join(slow)}.")


if __name__ == "__main__":
    main()
