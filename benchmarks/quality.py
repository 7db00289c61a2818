"""Granite's KL divergence from the original: our schemes, beside llama.cpp's files.

python -m benchmarks.quality --prose FILE --imatrix-text OUT
python -m benchmarks.quality --prose FILE --results JSON [--gguf NAME=FILE] [--model NAME=FOLDER]

The first writes text for `llama-imatrix`, from the same sources as the scored passages and apart
from them. The second adds rows to JSON, which `benchmarks.quality_plot` draws.

A GGUF's weights are expanded and run in fp32, so that it is spared the rounding of activations.
"""

import argparse
import inspect
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download

from localmla.chat.encoder import Encoder
from localmla.checkpoint.opening import open_source
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.files import folder_bytes
from localmla.quant.backends import real_backend
from localmla.quant.evaluation import measure
from localmla.quant.passages import PASSAGE_TOKENS
from localmla.reporting import Reporter
from tests.support.expanded import Expanded
from tests.support.granite import REPOSITORY

PARTS = 4  # of each text; each starts with a scored passage
IMATRIX_TOKENS = slice(1536, 1536 + 2750)  # of each part: 33k in all
CPU = torch.device("cpu")


def parts_of_texts(prose: Path, encoder: Encoder) -> list[list[int]]:
    """Of prose, Python's documentation and Python's source."""
    parts = []
    for text in (prose.read_text("utf-8"), "\n".join(topics.values()), inspect.getsource(argparse)):
        tokens = encoder.encode(text[:300_000])
        step = len(tokens) // PARTS
        parts += [tokens[part * step : (part + 1) * step] for part in range(PARTS)]
    return parts


def cases(arguments: argparse.Namespace, original: Checkpoint):
    """Each row's name, bytes, weights and kernels."""
    for name, path in arguments.gguf:
        source = Expanded(open_source(path, original.folder))
        yield name, path.stat().st_size, source, real_backend(source, CPU)
    variants = (
        (arguments.model, {}),
        (arguments.fp8_cache, {"cache_type": "fp8"}),
        (arguments.gpu_rounding, {"kernels": lambda: ReferenceKernels(capability=90)}),
    )
    for models, changes in variants:
        for name, path in models:
            source = Checkpoint(path)
            yield name, folder_bytes(path), source, real_backend(source, CPU)._replace(**changes)


def named_path(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    return name, Path(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--imatrix-text", type=Path)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".json"))
    for flag, about in {
        "--gguf": "a peer's file",
        "--model": "one of ours, on the C++ kernels",
        "--fp8-cache": "the same, with an fp8 cache",
        "--gpu-rounding": "one of ours on the torch twins, which round as a GPU does in prompts",
    }.items():
        parser.add_argument(flag, type=named_path, action="append", default=[], help=about)
    arguments = parser.parse_args()
    original = Checkpoint(Path(snapshot_download(REPOSITORY)))
    encoder = Encoder(original.folder)
    parts = parts_of_texts(arguments.prose, encoder)
    if arguments.imatrix_text:
        texts = (encoder.tokenizer.decode(part[IMATRIX_TOKENS]) for part in parts)
        arguments.imatrix_text.write_text("\n".join(texts), "utf-8")
    passages = [part[:PASSAGE_TOKENS] for part in parts]
    for name, nbytes, source, backend in cases(arguments, original):
        quality = measure(source, original, passages, backend, Reporter())
        row = {"bytes": nbytes, "peer": isinstance(source, Expanded), **quality._asdict()}
        rows = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
        arguments.results.write_text(json.dumps({**rows, name: row}, indent=2) + "\n")
        print(
            f"| {name} | {nbytes / 1e6:,.0f} MB | {quality.kl_mean:.4f} | {quality.kl_p99:.3f} "
            f"| {quality.top_token_agreement:.1%} | {quality.perplexity:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
