"""How long V2-Lite takes to quantize, calibrate and evaluate, and in how much memory.

python -m benchmarks.quantize [--shape v2-lite] [--layers 4] [--write-text]

It writes the first layers with random bf16 weights, and scales their times up to the whole model.
The outer matrices are counted once for every so many layers, so the estimates err on the slow side.
"""

import argparse
import contextlib
import json
import os
import random
import string
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.sources import read_architecture
from localmla.quant.calibration import token_budget
from localmla.quant.evaluation import evaluate_model
from localmla.quant.job import Wanted
from localmla.quant.recipe import Recipe
from localmla.reporting import Reporter
from localmla.sizes import GIB
from localmla.store.install import quantize_into
from localmla.store.making import Order
from tests.support.published import SHAPES, cut

GPU = torch.cuda.is_available()
WORDS = 8192  # so many different tokens spread over all experts
SCORED_WORDS = 8192


class Stopwatch(Reporter):
    """Notes the seconds of each task."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def task(self, description, total):
        start = time.perf_counter()
        yield lambda _: None
        self.seconds[description] = time.perf_counter() - start


def write_original(folder: Path, config: dict) -> None:
    """A shard for each layer. A token's own embedding is large, so that routing varies."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    inventory, weight_map = Inventory(read_architecture(folder)), {}
    layers = map(inventory.layer, range(len(inventory.architecture.layers)))
    for number, entries in enumerate([inventory.outer(), *layers]):
        tensors = {}
        for name, shape, role in entries:
            if role == "vector":
                tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
            else:
                size = 2.0 if role == "embedding" else shape[1] ** -0.5
                noise = torch.randn(shape, dtype=torch.bfloat16, device="cuda" if GPU else "cpu")
                tensors[f"{name}.weight"] = noise.mul_(size).cpu()
        save_file(tensors, folder / (shard := f"model-{number}.safetensors"))
        weight_map.update(dict.fromkeys(tensors, shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_tokenizer(folder: Path) -> list[str]:
    """A token for each word."""
    letters, count = random.Random(0), min(WORDS, read_architecture(folder).vocabulary)
    words = sorted({"".join(letters.choices(string.ascii_lowercase, k=6)) for _ in range(count)})
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return words


@contextlib.contextmanager
def measured(title: str, scale: float):
    process, done, sizes = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    if GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    start, stopwatch = time.perf_counter(), Stopwatch()
    yield stopwatch
    elapsed_s = time.perf_counter() - start
    done.set()
    vram = torch.cuda.max_memory_reserved() if GPU else 0
    tasks = ", ".join(f"{name} {seconds:.1f}" for name, seconds in stopwatch.seconds.items())
    print(
        f"| {title} | {elapsed_s:.1f} s | {elapsed_s * scale:.0f} s | {vram / GIB:.1f} GiB "
        f"| {max(sizes) / GIB:.1f} GiB | {tasks} |",
        flush=True,
    )


def run(root: Path, config: dict, scale: float, write_text: bool) -> None:
    write_original(original := root / "original", config)
    words, chance = write_tokenizer(original), random.Random(1)
    data, text = root / "calibration.txt", root / "scored.txt"
    data.write_text(" ".join(chance.choices(words, k=token_budget(read_architecture(original)))))
    text.write_text(" ".join(chance.choices(words, k=SCORED_WORDS)))
    jobs = {
        "quantize": Wanted(Recipe()),
        "quantize with no data": Wanted(Recipe(), data_free=True),
        "quantize to int2": Wanted(Recipe("int2")),
        "calibrate": Wanted(Recipe(), True, data),
    }
    if write_text:
        jobs["calibrate with no file"] = Wanted(Recipe(), True)
    print("| Work | Took | Whole model | Torch's VRAM | RAM | Tasks, in seconds |")
    for name, wanted in jobs.items():
        with measured(name, scale) as stopwatch:
            quantize_into(Order(original, wanted), root / name, stopwatch, print)
    for name in ("quantize", "calibrate"):
        with measured(f"eval after {name}", scale) as stopwatch:
            models = Checkpoint(root / name), Checkpoint(original)
            quality = evaluate_model(*models, text, "auto", stopwatch)
        print(quality, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="v2-lite")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--write-text", action="store_true", help="also calibrate with no file")
    arguments = parser.parse_args()
    whole, config = SHAPES[arguments.shape], cut(arguments.shape, arguments.layers)
    sparse = [c["num_hidden_layers"] - c.get("first_k_dense_replace", 0) for c in (whole, config)]
    with tempfile.TemporaryDirectory() as root:
        os.environ["LOCALMLA_HOME"] = root
        run(Path(root), config, sparse[0] / sparse[1], arguments.write_text)


if __name__ == "__main__":
    main()
