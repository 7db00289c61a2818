"""Records Granite's real routing over mixed text, and replays it through the cache's policy.

python -m benchmarks.routing --prose wikitext-2-valid.txt --out trace.json
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import localmla
from benchmarks.quality import parts_of_texts
from localmla.chat.encoder import Encoder
from localmla.engine.experts.policy import replay
from localmla.engine.request import Request
from localmla.quant.passages import PASSAGE_TOKENS
from tests.support.granite import REPOSITORY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    original = Path(snapshot_download(REPOSITORY, allow_patterns="*.json"))
    parts, trace = parts_of_texts(arguments.prose, Encoder(original)), []
    with localmla.load(REPOSITORY) as model:
        engine = model._engine
        for part in parts:
            request = Request(part[:PASSAGE_TOKENS], 1, keep_routing=True)
            for event in engine.events(engine.submit(request)):
                trace += event.routed_experts or []
    arguments.out.write_text(json.dumps(trace, separators=(",", ":")))
    print("| Experts in VRAM | Hit rate | Uploads a token |")
    for share in (0.125, 0.25, 0.5, 0.75):
        hit_rate, uploads = replay(np.array(trace), engine.architecture.mixture.experts, share)
        print(f"| {share:.1%} | {hit_rate:.0%} | {uploads:.1f} |")


if __name__ == "__main__":
    main()
