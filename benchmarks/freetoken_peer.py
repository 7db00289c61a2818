"""Times FreeToken 0.1.3 with its cache of experts, on the Qwen3 shape and VRAM of `peers.py`.

python -m benchmarks.freetoken_peer [--layers N]

It reads no GGUF file of this family, so it gets its own dummy weights, in NVFP4 like NVIDIA's
checkpoint: all matrices but the routers, the embedding and the head. Its routers are handed noise,
so that its picks are as even and unforeseeable as the other engines'.
"""

import argparse
import functools
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from benchmarks.llama_cache import CONTEXT_BYTES, PROMPT, REPEATS, TOKENS, TRIAL_TOKENS
from localmla.sizes import GIB
from tests.support.published import cut

SHAPE, VRAM_BYTES = "qwen3-30b-a3b", 8 * GIB
# Of the misses, the share that crosses PCIe while the CPU computes the rest, as in its `hybrid`.
# None is its `offload`, in which all do.
FETCHED_SHARES = 0.35, 0.5, 0.65, None


def write_folder(folder: Path, layers: int) -> None:
    ignored = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
    quantization = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    config = cut(SHAPE, layers) | {"architectures": ["Qwen3MoeForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="?").save_pretrained(folder)


def adapt(folder: Path) -> None:
    """Gives FreeToken random picks, a smaller card, and a quicker way to make its weights."""
    from freetoken.engine import engine
    from freetoken.layers import moe
    from freetoken.moe import expert_banks

    pick, fill = moe.fused_topk, expert_banks._dummy_fill

    def pick_at_random(gating_output: torch.Tensor, **others: object) -> object:
        return pick(gating_output=gating_output.exponential_(), **others)

    @functools.cache
    def bank(role: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        fill(role, one_expert := torch.empty(shape[1:], dtype=dtype))
        return one_expert

    moe.fused_topk = pick_at_random
    expert_banks._dummy_fill = lambda role, to: to.copy_(bank(role, to.shape, to.dtype))
    engine.get_free_memory = lambda _: VRAM_BYTES - CONTEXT_BYTES - torch.cuda.memory_reserved()
    # By default its one rank meets itself at a port that is open to the network.
    engine.EngineConfig.distributed_addr = (folder / "rendezvous").as_uri()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def start(folder: Path, layers: int):
    from freetoken.llm import LLM

    write_folder(folder, layers)
    adapt(folder)
    context = PROMPT + TOKENS
    return LLM(
        str(folder),
        use_dummy_weight=True,
        max_running_req=1,
        cache_type="naive",  # of prefixes, which random prompts do not share
        max_seq_len_override=context,
        kv_reserve_tokens=context,
        moe_strategy="hybrid",
        moe_cache_auto=True,
        moe_hybrid_max_fetch=cut(SHAPE, layers)["num_experts"],
        moe_prefill_hit_d2d=True,
    )


def times_s(llm, prompt_tokens: int, tokens: int) -> list[float]:
    """From the request to each token. They are greedy, which is its fastest."""
    from freetoken.core import SamplingParams
    from freetoken.message import DetokenizeMsg

    def note(replies: list) -> None:
        found.extend(time.perf_counter() for each in replies if isinstance(each, DetokenizeMsg))

    found, llm.send_result = list[float](), note
    prompt = random.choices(range(llm.engine.config.model_config.vocab_size), k=prompt_tokens)
    start_s = time.perf_counter()
    llm.generate([prompt], SamplingParams(ignore_eos=True, max_tokens=tokens))
    return [at_s - start_s for at_s in found]


def decode_tps(llm, tokens: int) -> float:
    """The first tokens fill the cache."""
    found = times_s(llm, 1, TRIAL_TOKENS + tokens + 1)[TRIAL_TOKENS:]
    return (len(found) - 1) / (found[-1] - found[0])


def choose(llm, fetched_share: float | None) -> str:
    """Captures its graph again, and names the setting."""
    cache = llm.engine.moe_offload_cache
    cache.decode_target = "hybrid" if fetched_share else "gpu"
    cache.hybrid_fetch_fraction = fetched_share or 0.0
    llm.rebuild_cache(moe_cache_size=cache.cache_size)
    return f"hybrid, fetching {fetched_share:.0%}" if fetched_share else "offload"


def time_engine(llm) -> None:
    trials, cache = {}, llm.engine.moe_offload_cache
    for share in FETCHED_SHARES:
        setting, trials[share] = choose(llm, share), decode_tps(llm, TRIAL_TOKENS)
        print(f"  {setting}: {trials[share]:.1f}", flush=True)
    setting = choose(llm, max(trials, key=trials.__getitem__))
    decode = statistics.median(decode_tps(llm, TOKENS) for _ in range(REPEATS))
    held = cache.cache_size / cache.num_layers / cache.num_experts
    print(f"FreeToken decodes at {decode:.1f}, caching {held:.0%}: {setting}", flush=True)
    speeds = [PROMPT / times_s(llm, PROMPT, 1)[0] for _ in range(1 + REPEATS)][1:]
    peak_gib = (CONTEXT_BYTES + torch.cuda.max_memory_reserved()) / GIB
    print(f"FreeToken prefills at {statistics.median(speeds):.0f}, in {peak_gib:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="fewer only show that it starts")
    with tempfile.TemporaryDirectory() as folder:
        time_engine(start(Path(folder), parser.parse_args().layers))


if __name__ == "__main__":
    main()
