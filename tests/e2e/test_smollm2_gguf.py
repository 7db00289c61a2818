"""Real answers from a GGUF file that the `gguf` package writes from SmolLM2's weights."""

import json
from pathlib import Path

import gguf
import pytest
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from tests.e2e.test_smollm2 import MESSAGES, QUESTION, REPOSITORY, SMALL
from tests.server.support import Port
from tests.support import cli
from tests.support.serving import serving
from tests.support.terminal import Terminal

pytestmark = pytest.mark.xdist_group("smollm2")


@pytest.fixture(scope="module")
def original():
    return Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "SmolLM2-Q8_0.gguf"
    config = json.loads((original / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    _add_sizes(writer, config)
    _add_tokenizer(writer, original)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in load_file(original / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            weights = weights.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)
        type = gguf.GGMLQuantizationType["Q8_0" if weights.ndim > 1 else "F32"]
        stored = gguf.quantize(weights.float().numpy(), type)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_sizes(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer, original):
    tokenizer = json.loads((original / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    controls = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in controls else 1 for token in tokens])
    gguf.SpecialVocab(original, load_merges=True).add_to_gguf(writer, quiet=True)


def test_run(file, original):
    answer = cli.localmla_here("run", file, QUESTION, *SMALL, "--json").json()
    assert "Paris" in answer["text"] and answer["finish_reason"] == "stop"
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert answer["prompt_tokens"] == len(prompt)


def test_chat(file):
    with Terminal(file, *SMALL) as terminal:
        terminal.wait_for(file.stem)
        terminal.type(f"{QUESTION}\r")
        terminal.wait_for("Paris")


def test_serve(file):
    with serving(file, *SMALL, variables=cli.environment()) as server:
        completions = Port(server.port).openai.chat.completions
        [choice] = completions.create(model=file.stem, messages=MESSAGES).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
