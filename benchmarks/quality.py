"""Granite's KL divergence from the original: our kernels, beside a GGUF file's weights.

python -m benchmarks.quality --prose wikitext-2-valid.txt [--gguf granite-q4_k_m.gguf]

The GGUF's weights are expanded and run in fp32, so that it is spared the rounding of activations.
"""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import localmla
from localmla.files import folder_bytes
from localmla.store.home import Slot
from tests.support.compare import divergence
from tests.support.granite import REPOSITORY

PASSAGES_EACH, LENGTH = 4, 512
HALF = LENGTH // 2


def passages(prose: Path) -> list[list[int]]:
    """Evenly spaced, from prose, Python's documentation and Python's source."""
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    found = []
    for text in (prose.read_text("utf-8"), "\n".join(topics.values()), inspect.getsource(argparse)):
        tokens = tokenizer(text[:300_000])["input_ids"]
        step = len(tokens) // PASSAGES_EACH
        found += [tokens[i * step : i * step + LENGTH] for i in range(PASSAGES_EACH)]
    return found


def take_gguf_weights(model: torch.nn.Module, path: Path) -> None:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str) -> torch.Tensor:
        tensor = stored[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    def halves(weights: torch.Tensor) -> torch.Tensor:
        """GGUF interleaves each head's rotary pairs."""
        width = model.config.hidden_size // model.config.num_attention_heads
        return weights.unflatten(0, (-1, width // 2, 2)).transpose(1, 2).flatten(0, 2)

    model.model.embed_tokens.weight.copy_(read("token_embd"))
    for number, layer in enumerate(model.model.layers):
        attention, experts, block = layer.self_attn, layer.block_sparse_moe.experts, f"blk.{number}"
        attention.q_proj.weight.copy_(halves(read(f"{block}.attn_q")))
        attention.k_proj.weight.copy_(halves(read(f"{block}.attn_k")))
        attention.v_proj.weight.copy_(read(f"{block}.attn_v"))
        attention.o_proj.weight.copy_(read(f"{block}.attn_output"))
        gate, up = read(f"{block}.ffn_gate_exps"), read(f"{block}.ffn_up_exps")
        experts.gate_up_proj.copy_(torch.cat([gate, up], 1))
        experts.down_proj.copy_(read(f"{block}.ffn_down_exps"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    texts = passages(arguments.prose)
    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    originals = [model(torch.tensor([text])).logits[0, HALF:].clone() for text in texts]

    def report(name: str, nbytes: int, logits_of) -> None:
        pairs = ((logits_of(text)[HALF:], own) for text, own in zip(texts, originals, strict=True))
        scores = [(divergence(a, b), (a.argmax(1) == b.argmax(1)).float().mean()) for a, b in pairs]
        kl, same = torch.tensor(scores).mean(0)
        print(f"| {name} | {nbytes / 1e6:.0f} MB | {kl:.4f} | {same:.1%} |", flush=True)

    print("| Weights and kernels | Size | KL | Same top token |")
    if arguments.gguf:
        take_gguf_weights(model, arguments.gguf)
        size = arguments.gguf.stat().st_size
        report(arguments.gguf.name, size, lambda text: model(torch.tensor([text])).logits[0])
    for kv_cache in ("auto", "fp8"):
        with localmla.load(REPOSITORY, device=arguments.device, kv_cache=kv_cache) as ours:
            size, engine = folder_bytes(Slot(REPOSITORY).folder), ours._engine
            report(f"int4, prefill, cache {kv_cache}", size, engine.logits)
            report(f"int4, decode, cache {kv_cache}", size, lambda t, e=engine: e.logits(t, 1))


if __name__ == "__main__":
    main()
