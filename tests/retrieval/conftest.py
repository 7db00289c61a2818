import json

import pytest
import torch

from tests.support.tiny import write_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]


@pytest.fixture
def embedder(tmp_path):
    """A tiny random one that reads 8 tokens, with a module that has weights of its own."""
    import transformers
    from safetensors.torch import save_file

    folder = tmp_path / "embedder"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
        for n, (name, path) in enumerate(folders.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 8})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "h "}})
    configs = {
        "1_Pooling": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
        "2_Dense": {"in_features": 16, "out_features": 6, "bias": False},
    }
    for name, values in configs.items():
        (folder / name).mkdir()
        write_json(folder / name / "config.json", values)
    save_file({"linear.weight": torch.randn(6, 16) / 4}, folder / "2_Dense" / "model.safetensors")
    return folder
