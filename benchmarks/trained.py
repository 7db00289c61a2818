"""Trains a small model of each family, and compares its KL from transformers in each placement.

python -m benchmarks.trained [SHAPE ...] [--seconds 60] [--tokens 4096] [--schemes none int4]

Random weights attend evenly and forget at once, which hides faults. These models learn Python, byte
by byte, from the standard library. It fails if the placements disagree.
"""

import argparse
import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor

from localmla.checkpoint.opening import open_source
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.cli import localmla_here
from tests.support.compare import divergence
from tests.support.published import SHAPES, cut
from tests.support.tiny import logits_of, write_json, write_tokenizer

FAMILIES = "qwen3.6-35b-a3b", "qwen3-coder-next", "gpt-oss-20b", "gemma-4-26b-a4b"
FAMILIES += "inkling-2-mini", "nemotron-3-nano"
OTHERS = "qwen3.8-27b", "gemma-4-31b", "nemotron-3-super"
# Heads keep their published widths, and windows their lengths, so the kernels are the real ones.
SIZES = {
    "vocab_size": 261,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "unpadded_vocab_size": 261,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "mamba_num_heads": 8,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 256,
    "moe_latent_size": 128,
    "n_routed_experts": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
}
LAYERS, STEP_TOKENS, LEARNING_RATE, WARM_UP_STEPS = 4, 8192, 2e-3, 10
# Placements round their activations differently, so each may exceed the least KL by this much.
SLACK_FACTOR, SLACK = 1.25, 2e-3


def small_config(shape: str) -> dict:
    sizes = {key: size for key, size in SIZES.items() if key in SHAPES[shape]}
    return {
        **cut(shape, LAYERS),
        **sizes,
        "pad_token_id": None,
        "bos_token_id": 256,
        "eos_token_id": 258,
    }


def library_bytes() -> Tensor:
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)


def train(config: dict, text: Tensor, options: argparse.Namespace) -> torch.nn.Module:
    """Every eighth step has long rows, for a long memory. The weights end as values of bf16."""
    torch.manual_seed(0)
    settings = json.loads(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(settings.pop("model_type"), **settings),
        dtype=torch.float32,
        experts_implementation="eager",
    ).to(device := "cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    step, end_s = 0, time.monotonic() + options.seconds
    while (left_s := end_s - time.monotonic()) > 0:
        step, length = step + 1, options.tokens if step % 8 == 7 else min(options.tokens, 256)
        rate = LEARNING_RATE * min(1, step / WARM_UP_STEPS, 3 * left_s / options.seconds)
        optimizer.param_groups[0]["lr"] = rate
        starts = torch.randint(len(text) - length, (max(1, options.step_tokens // length), 1))
        rows = text[starts + torch.arange(length)].to(device, torch.long)
        model(rows, labels=rows, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    print(f"{config['model_type']}: {step} steps")
    return model.cpu().eval()


def save(model: torch.nn.Module, config: dict, folder: Path) -> None:
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model.save_pretrained(folder, state_dict=weights)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)


def placements(has_experts: bool, context: int) -> dict[str, Options]:
    common = {"context": context, "speculate": "off", "keeps_history": False}
    found = {"CPU": Options("cpu", **common)}
    if torch.cuda.is_available():
        found["GPU"] = Options("cuda", **common)
        if has_experts:
            found["Offload"] = Options("cuda", experts_in_vram=0.5, **common)
    return found


def compare(folder: Path, tokens: list[int], true: Tensor) -> dict[str, tuple[float, float]]:
    """The KL of the tokens that run as a prompt, and of the last eighth, which are decoded."""
    source, prompt, found = open_source(folder), len(tokens) * 7 // 8, {}
    for name, options in placements(bool(source.architecture.mixture), len(tokens) + 64).items():
        with contextlib.closing(start_engine(source, options, Reporter())) as engine:
            logits = engine.logits(tokens, prompt).cpu()
        found[name] = (
            divergence(logits[:prompt], true[:prompt]),
            divergence(logits[prompt:], true[prompt:]),
        )
    return found


def measure(shape: str, text: Tensor, options: argparse.Namespace, scratch: Path) -> bool:
    """Whether the placements agree, on a text that the model has not seen."""
    config, tokens = small_config(shape), text[-options.tokens :].tolist()
    model = train(config, text[: -options.tokens], options)
    true = logits_of(model, tokens)
    loss = torch.nn.functional.cross_entropy(true[:-1], torch.tensor(tokens[1:]))
    save(model, config, original := scratch / "original")
    agree = True
    for scheme in options.schemes:
        out = scratch / scheme
        localmla_here("quantize", original, "--out", out, "--scheme", scheme, "--json").json()
        found = compare(out, tokens, true)
        cells = (f"{name} {prefill:.5f}, {decode:.5f}" for name, (prefill, decode) in found.items())
        print(f"| {shape} | {loss:.2f} | {scheme} | {' | '.join(cells)} |", flush=True)
        for phase in zip(*found.values(), strict=True):
            least = 0 if scheme == "none" else min(phase)
            agree &= all(kl <= SLACK_FACTOR * least + SLACK for kl in phase)
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join((*FAMILIES, *OTHERS))}")
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--step-tokens", type=int, default=STEP_TOKENS)
    parser.add_argument("--schemes", nargs="+", default=["none", "int4"])
    options, text, failed = parser.parse_args(), library_bytes(), []
    print("| Shape | Loss | Scheme | KL in prefill, and in decode |")
    for shape in options.shapes or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            failed += [] if measure(shape, text, options, Path(scratch)) else [shape]
    if failed:
        raise SystemExit(f"The placements disagree on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
