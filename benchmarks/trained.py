"""Trains a small model of each family, and compares its KL from transformers in each placement.

python -m benchmarks.trained [SHAPE ...] [--steps 1500] [--seconds 60] [--schemes none int4]

Random weights attend evenly and forget at once, which hides faults. These models learn Python, byte
by byte, from the standard library. It fails if the placements disagree, and if a model has learnt
too little for that to mean anything: with a short memory, transformers itself must disagree.

An indexer keeps its published budget, and its model also learns to recall facts from far back.
With another choice of keys, too, transformers itself must disagree.
"""

import argparse
import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from benchmarks.trained_indexers import (
    answer_loss,
    index_queries,
    indexer_losses,
    with_other_keys,
    with_questions,
)
from localmla.checkpoint.inventory import HASH_TABLE
from localmla.checkpoint.opening import open_source
from localmla.checkpoint.reader import WeightSource
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.cli import localmla_here
from tests.support.compare import divergence, typical_error
from tests.support.published import SHAPES, cut
from tests.support.tiny import break_ties_in_order, new_model, write_json, write_tokenizer

FAMILIES = "qwen3.6-35b-a3b", "qwen3-coder-next", "gpt-oss-20b", "gemma-4-26b-a4b"
FAMILIES += "inkling-2-mini", "nemotron-3-nano", "qwen3.8-flash-next", "glm-5.2", "v4-flash"
FAMILIES += "glm-5.3-flash", "v3.2"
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
    "hc_lowrank": 64,
    "ngram_vocab_size_base": 4096,
    "q_lora_rank": 128,
    "index_n_heads": 8,
    "o_groups": 2,
    "o_lora_rank": 128,
}
LAYERS, LEARNING_RATE, WARM_UP_STEPS, SHORT_ROW, SHORT_MEMORY = 4, 2e-3, 30, 512, 128
# Placements round their activations differently, so each may exceed the least KL by this much.
SLACK_FACTOR, SLACK = 1.25, 5e-4
MARGIN = 5  # a fault must cost this many times what a check allows


def small_config(shape: str) -> dict:
    sizes = {key: size for key, size in SIZES.items() if key in SHAPES[shape]}
    if "q_lora_rank" in sizes:
        sizes["num_key_value_heads"] = 4 if "kv_lora_rank" in SHAPES[shape] else 1
    if "linear_attn_config" in SHAPES[shape]:
        sizes["linear_attn_config"] = {**SHAPES[shape]["linear_attn_config"], "num_heads": 2}
    if "topk_group" in SHAPES[shape] and "index_topk" in SHAPES[shape]:
        sizes.update(n_group=1, topk_group=1)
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


def every_expert(experts: torch.nn.Module, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """For training, all experts take every token: the loop over picks would wait for the GPU."""

    def product(rows: Tensor, name: str) -> Tensor:
        matrices = getattr(experts, name)
        y = rows @ (matrices if experts.is_transposed else matrices.mT)
        return y + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else y

    if experts.has_gate:
        hidden = experts._apply_gate(product(x, "gate_up_proj"))
    else:
        hidden = experts.act_fn(product(x, "up_proj"))
    shares = x.new_zeros(len(x), len(hidden)).scatter_add(1, picks, weights)
    return (product(hidden, "down_proj") * shares.T[..., None]).sum(0)


def untrained(config: dict) -> torch.nn.Module:
    torch.manual_seed(0)
    model = new_model(config)
    for name, tensor in model.state_dict().items():
        # As transformers starts the delta rule, it forgets within a token, and never learns not to.
        if name.endswith("linear_attn.A_log"):
            tensor.copy_(torch.linspace(-8, -1, len(tensor)))
        if name.endswith("forget_gate.dt_bias"):  # likewise
            tensor.uniform_(-9, -2)
        # Gemma's scores have no divisor. With gains of 1, its softmax is too steep to learn.
        if name.endswith("k_norm.weight") and config["model_type"] == "gemma4_text":
            tensor.fill_(2 / len(tensor) ** 0.5)
        if name.endswith("kpool_compress_gate"):  # all ones would give every channel one gate
            tensor.normal_(std=0.02)
        if name.endswith(HASH_TABLE):
            tensor.copy_(torch.rand(len(tensor), config["n_routed_experts"]).argsort()[:, :2])
    if index_queries(model):  # or the wide heads' results drown a fact before its layer reads it
        model.get_input_embeddings().weight.data.normal_()
    break_ties_in_order(model)
    return model


def lesson(model: torch.nn.Module, text: Tensor) -> Tensor:
    """The inputs and the labels, stacked, for rows of bytes."""
    return torch.stack(with_questions(text) if index_queries(model) else (text, text)).long()


def add_gradients(model: torch.nn.Module, rows: Tensor) -> None:
    inputs, labels = rows.unbind()
    with indexer_losses(model, inputs) as losses:
        output = model(inputs, labels=labels, use_cache=False)
    if losses:
        losses.append(answer_loss(output.logits, inputs, labels))
    sum(losses, output.loss).backward()


def gradient_adders(model: torch.nn.Module, batches: list[Tensor]) -> list[Callable[[], None]]:
    """For the lessons that they hold by then. A GPU replays graphs: Python would be slower."""
    if not batches[0].is_cuda:
        return [functools.partial(add_gradients, model, rows) for rows in batches]
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for rows in batches:
            add_gradients(model, rows)  # so that the graphs add to gradients that exist
    graphs = [torch.cuda.CUDAGraph() for _ in batches]
    for graph, rows in zip(graphs, batches, strict=True):
        with torch.cuda.graph(graph, pool, stream):
            add_gradients(model, rows)
    return [graph.replay for graph in graphs]


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def train(model: torch.nn.Module, text: Tensor, options: argparse.Namespace) -> int:
    """Returns its steps. Every fourth has long rows. The weights end as values of bf16."""
    device, tokens = "cuda" if torch.cuda.is_available() else "cpu", options.tokens
    ALL_EXPERTS_FUNCTIONS.register("every", every_expert)
    model.to(device).config._experts_implementation = "every"
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    torch.set_float32_matmul_precision("high")
    # Inkling's bias takes much memory, and with no rope it needs no practice at the full length.
    longest = tokens // 2 if "inkling" in model.config.model_type else tokens
    lengths = longest, min(longest, SHORT_ROW)
    batches = [torch.zeros(2, tokens // n, n, dtype=torch.long, device=device) for n in lengths]
    adders = gradient_adders(model, batches)
    step, start_s = 0, time.monotonic()
    while (done := max(step / options.steps, (time.monotonic() - start_s) / options.seconds)) < 1:
        step += 1
        rate = LEARNING_RATE * min(1, step / WARM_UP_STEPS, 3 * (1 - done))
        optimizer.param_groups[0]["lr"] = rate
        rows, add = batches[step % 4 > 0], adders[step % 4 > 0]
        _, count, length = rows.shape
        starts = torch.randint(len(text) - length, (count, 1))
        rows.copy_(lesson(model, text[starts + torch.arange(length)]))
        optimizer.zero_grad(set_to_none=False)
        add()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.set_float32_matmul_precision("highest")
    model.eval().config._experts_implementation = "eager"
    for tensor in model.state_dict().values():
        tensor.copy_(as_stored(tensor))
    return step


@torch.no_grad()
def reference_logits(model: torch.nn.Module, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """With the whole text, and with a memory of `SHORT_MEMORY` to twice as many tokens."""
    ids = torch.tensor(tokens, device=model.device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        whole = model(ids[None], use_cache=False).logits[0]
        runs = model(ids.unfold(0, 2 * SHORT_MEMORY, SHORT_MEMORY), use_cache=False).logits
    forgetful = torch.cat((runs[0, :SHORT_MEMORY], *runs[:, SHORT_MEMORY:]))
    return whole.cpu(), forgetful.cpu()


def save(model: torch.nn.Module, config: dict, folder: Path) -> None:
    weights = {name: as_stored(tensor) for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model.save_pretrained(folder, state_dict=weights)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)


def placements(has_experts: bool, context: int) -> dict[str, Options]:
    common = {"threads": 2, "context": context, "speculate": "off", "keeps_history": False}
    found = {"CPU": Options("cpu", **common)}
    if torch.cuda.is_available():
        found["GPU"] = Options("cuda", **common)
        if has_experts:
            found["Offload"] = Options("cuda", experts_in_vram=0.25, pcie_share=0.4, **common)
    return found


def logits_in(source: WeightSource, options: Options, tokens: list[int], prompt: int) -> Tensor:
    with contextlib.closing(start_engine(source, options, Reporter())) as engine:
        logits, runner = engine.logits(tokens, prompt).cpu(), engine.runner
        assert runner.model.kernels.name.startswith("Triton") == (options.device == "cuda")
        assert options.experts_in_vram is None or runner.offload.has_misses
    return logits


def measure(shape: str, text: Tensor, options: argparse.Namespace, scratch: Path) -> list[str]:
    """What is wrong, on a text that the model has not seen. Its last eighth is decoded."""
    model = untrained(config := small_config(shape))
    tokens, labels = lesson(model, text[None, -options.tokens :])[:, 0].tolist()
    steps = train(model, text[: -options.tokens], options)
    torch.cuda.empty_cache()  # of its graphs, which took gigabytes
    (true, forgetful_logits), prompt = reference_logits(model, tokens), len(tokens) * 7 // 8
    loss = torch.nn.functional.cross_entropy(true[:-1], torch.tensor(labels[1:]))

    def divergences(scheme: str, where: str, logits: Tensor) -> Tensor:
        kls = [
            divergence(logits[rows], true[rows]) for rows in (slice(prompt), slice(prompt, None))
        ]
        figures = f"{kls[0]:.5f} | {kls[1]:.5f} | {typical_error(logits, true):.2%}"
        print(f"| {shape} | {steps} | {loss:.2f} | {scheme} | {where} | {figures} |", flush=True)
        return torch.tensor(kls)

    forgetful, faults = divergences("none", "Short memory", forgetful_logits), []
    other_keys = torch.tensor(torch.inf)
    if index_queries(model):
        other_logits, _ = reference_logits(with_other_keys(model), tokens)
        other_keys = divergences("none", "Other keys", other_logits)
    save(model.cpu(), config, original := scratch / "original")
    for scheme in options.schemes:
        out = scratch / scheme
        localmla_here("quantize", original, "--out", out, "--scheme", scheme, "--json").json()
        source = open_source(out)
        places = placements(bool(source.architecture.mixture), len(tokens) + 64).items()
        found = torch.stack(
            [divergences(scheme, name, logits_in(source, o, tokens, prompt)) for name, o in places]
        )
        least = 0 if scheme == "none" else found.amin(0)
        if not (found <= (allowed := SLACK_FACTOR * least + SLACK)).all():
            faults.append(f"The placements disagree on {shape} in {scheme}.")
        if not (other_keys > MARGIN * allowed).all():
            faults.append(f"A wrong choice of keys would hardly show in {shape} in {scheme}.")
    if not (forgetful > MARGIN * SLACK).all():
        faults.append(f"{shape} has learnt no long memory. Train it for more steps.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join((*FAMILIES, *OTHERS))}")
    parser.add_argument("--steps", type=int, default=1500, help="of training, for each")
    parser.add_argument("--seconds", type=float, default=60, help="at most, for those steps")
    parser.add_argument("--tokens", type=int, default=4096, help="a multiple of 128, from 256")
    parser.add_argument("--schemes", nargs="+", default=["none", "int4"])
    options, text, faults = parser.parse_args(), library_bytes(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Shape | Steps | Loss | Scheme | Where | KL in prefill | In decode | Logits' error |")
    for shape in options.shapes or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            faults += measure(shape, text, options, Path(scratch))
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
