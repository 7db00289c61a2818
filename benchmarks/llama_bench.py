"""Runs the `llama-bench` of llama.cpp, or of ik_llama.cpp."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from localmla.platform.cpu import usable_cores

# Flash attention, and a prompt in one batch: its fastest settings while VRAM is plentiful.
ON_GPU = "-fa", 1, "-ub", 4096, "-b", 4096
# ggml's threads meet after every operation. If this lets them sleep there, they are far slower.
WAIT_POLICY = "OMP_WAIT_POLICY"


class Speeds(NamedTuple):
    """In tokens per second."""

    decode: float
    prefills: list[float]  # one for each length of prompt


def experts_in_ram(layers: int = 999) -> tuple[object, ...]:
    """The flags that leave the first layers' experts to the CPU, pinned and not mapped."""
    return "-ncmoe", layers, "-lm", "none", "-t", usable_cores()


def llama_bench(
    program: str,
    file: str | Path,
    *flags: object,
    tokens: int,
    prompts: Sequence[int] = (),
    repeats: int = 3,
) -> Speeds:
    """Medians. Where the flags give a setting several values, the best counts."""
    work = "-p", ",".join(map(str, prompts)) or 0, "-n", tokens, "-r", repeats
    command = "env", "-u", WAIT_POLICY, program, "-m", file, "-o", "json", *work, *flags
    runs = json.loads(subprocess.check_output(list(map(str, command))))
    decode, *prefills = (
        max(statistics.median(run["samples_ts"]) for run in runs if run["n_prompt"] == length)
        for length in (0, *prompts)
    )
    return Speeds(decode, prefills)
