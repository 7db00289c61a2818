"""Times localmla and llama.cpp on the CPU by turns, since a shared machine's speed drifts.

python -m benchmarks.cpu --llama-bench PATH --granite FILE.gguf --v2-lite FILE.gguf
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.published import SHAPES

TURNS = 5


def output_of(*command: object) -> dict:
    return json.loads(
        subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    )


def compare(name: str, model: list, peer: list, prompt: int, tokens: int, threads: int) -> None:
    ours, theirs = [], []
    for _ in range(TURNS):
        work = ["--prompt-tokens", prompt, "--tokens", tokens, "--threads", threads, "--repeats", 2]
        run = output_of(
            sys.executable, "-m", "localmla", "bench", *model, *work, "--device", "cpu", "--json"
        )
        ours.append((run["prefill_tps"], run["decode_tps"]))
        runs = output_of(*peer, "-p", prompt, "-n", tokens, "-t", threads, "-r", 2, "-o", "json")
        theirs.append(tuple(run["avg_ts"] for run in runs))
    for index, phase in enumerate(("prefill", "decode")):
        sides = [sorted(run[index] for run in side) for side in (ours, theirs)]
        shown = (
            f"{statistics.median(side):.1f} ({side[0]:.1f} to {side[-1]:.1f})" for side in sides
        )
        ratio = statistics.median(sides[0]) / statistics.median(sides[1])
        print(f"| {name}, {phase} | {' | '.join(shown)} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--granite")
    parser.add_argument("--v2-lite")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print("| Work | localmla | llama.cpp | Ratio |")
    if arguments.granite:
        peer = [arguments.llama_bench, "-m", arguments.granite]
        compare("Granite", ["granite-moe-1b"], peer, 512, 64, arguments.threads)
    if arguments.v2_lite:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHAPES["v2-lite"]))
            peer = [arguments.llama_bench, "-m", arguments.v2_lite]
            compare("V2-Lite shape", [folder, "--random-weights"], peer, 256, 32, arguments.threads)


if __name__ == "__main__":
    main()
