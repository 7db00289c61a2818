"""Times llama.cpp with its cache of experts (`--moe-cache-mib`), at its best settings in some VRAM.

python -m benchmarks.llama_cache FILE FOLDER_OF_LIBLLAMA --vram 8GiB [--kept 0.5]

Decode and prefill each get their own settings, which one server could not have together.
`--kept` is the share of the model that the file has, and the speeds are the whole model's.
"""

import argparse
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.libllama import Model
from localmla.platform.cpu import usable_cores
from localmla.sizes import MIB, ceil_div, parse_size

PROMPT, TOKENS, REPEATS = 4096, 64, 3
CONTEXT_BYTES = 512 * MIB  # of CUDA's. Less than localmla sets aside, and its pool is not counted
DECODE_BATCH, PROMPT_BATCHES = 512, (4096, 2048, 1024, 512)
CPU_SHARES = 0.55, 0.0, 0.35, 0.95  # the first also decides on the threads
TRIAL_TOKENS = 16  # as many again come first, and fill the cache
TOKEN_LIMIT_S = 0.05  # on average. A slower setting is timed on fewer tokens


class Setting(NamedTuple):
    batch: int
    threads: int
    cache_bytes: int
    cpu_share: float = 0.0

    def __str__(self) -> str:
        cache = f"--moe-cache-mib {self.cache_bytes // MIB} --moe-cache-cpu-share {self.cpu_share}"
        return f"-ub {self.batch} -t {self.threads} {cache}"


def spare_bytes(model: Model, batch: int, vram_bytes: int, kept: float) -> int:
    """Of VRAM. The CUDA context and the working space do not shrink with the model."""
    with model.context(PROMPT, batch, 1):
        buffers = model.buffers()
    for_model = vram_bytes - CONTEXT_BYTES - buffers.pop("compute")
    return round(kept * for_model) - model.vram_bytes - sum(buffers.values())


def decode_tps(model: Model, setting: Setting, tokens: int, repeats: int) -> float:
    with model.context(PROMPT, *setting) as speed:
        speed(TRIAL_TOKENS, 1, TRIAL_TOKENS * TOKEN_LIMIT_S)
        return statistics.median(speed(tokens, 1, tokens * TOKEN_LIMIT_S) for _ in range(repeats))


def time_decode(model: Model, vram_bytes: int, kept: float) -> None:
    def trial(setting: Setting) -> None:
        trials[setting] = kept * decode_tps(model, setting, TRIAL_TOKENS, 1)
        print(f"  {setting}: {trials[setting]:.1f}", flush=True)

    trials, cores = dict[Setting, float](), usable_cores(logical=True)
    cache_bytes = spare_bytes(model, DECODE_BATCH, vram_bytes, kept)
    if cache_bytes < 0:
        raise SystemExit("llama.cpp's weights besides the experts do not fit in this VRAM.")
    for threads in (cores, ceil_div(cores, 2)):
        trial(Setting(DECODE_BATCH, threads, cache_bytes, CPU_SHARES[0]))
    first = max(trials, key=trials.__getitem__)
    for share in CPU_SHARES[1:]:
        trial(first._replace(cpu_share=share))
    trial(first._replace(cache_bytes=0, cpu_share=0.0))
    best = max(trials, key=trials.__getitem__)
    speed = kept * decode_tps(model, best, TOKENS, REPEATS)
    hits = re.findall(r"hit rate = ([\d.]+%)", "".join(model.log)) or ["no"]
    print(f"llama.cpp decodes at {speed:.1f}, with {hits[0]} hits: {best}", flush=True)


def time_prefill(model: Model, vram_bytes: int, kept: float) -> None:
    """Each batch uploads the experts that are not cached, so the largest that fits is best."""
    spares = ((batch, spare_bytes(model, batch, vram_bytes, kept)) for batch in PROMPT_BATCHES)
    batch, cache_bytes = next(pair for pair in spares if pair[1] >= 0)
    setting = Setting(batch, usable_cores(logical=True), cache_bytes)
    with model.context(PROMPT, *setting) as speed:
        speed(TRIAL_TOKENS, 1, TRIAL_TOKENS * TOKEN_LIMIT_S)
        speeds = [kept * speed(1, PROMPT, math.inf) for _ in range(1 + REPEATS)][1:]
    print(f"llama.cpp prefills at {statistics.median(speeds):.0f}: {setting}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vram", required=True, type=lambda text: parse_size(text, 0))
    parser.add_argument("--kept", type=float, default=1.0)
    arguments = parser.parse_args()
    model = Model(arguments.folder, arguments.file)
    time_decode(model, arguments.vram, arguments.kept)
    time_prefill(model, arguments.vram, arguments.kept)


if __name__ == "__main__":
    main()
