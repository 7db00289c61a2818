"""The packed forms that the later families are published in, pulled in small pieces."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from localmla.checkpoint.reader import Checkpoint
from tests.checkpoint.test_published_forms import FORMS
from tests.store.support import NAME, pull
from tests.store.test_streaming import FILE, scaled_down  # noqa: F401
from tests.support.compare import error
from tests.support.tiny import change_json, write_model, write_tokenizer


@pytest.mark.parametrize("form", FORMS)
def test_fp4_keeps_its_values_and_the_rest_is_rounded(form, hub):
    config, pack, quantization, element = FORMS[form]
    shutil.rmtree(hub.folder)
    write_model(hub.folder, config)
    write_tokenizer(hub.folder)
    packed = {}
    for name, weights in load_file(hub.folder / FILE).items():
        packed |= (pack(name, weights) or (weights, {name: weights}))[1]
    save_file({name: tensor.clone() for name, tensor in packed.items()}, hub.folder / FILE)
    change_json(hub.folder / "config.json", quantization_config=quantization)
    pulled = pull(NAME).json()
    assert pulled["scheme"] == ("int4" if element == "fp8" else element)
    assert hub.sent_bytes < 1.25 * (hub.folder / FILE).stat().st_size  # biases come twice
    before, after = Checkpoint(hub.folder), Checkpoint(Path(pulled["path"]))
    for entry in before.inventory:
        is_exact = before.keeps_values(entry) or entry.role in ("vector", "router")
        bound = 0 if is_exact else 0.12 if entry.role == "expert" else 0.01
        assert error(after.matrix(entry).expand(), before.matrix(entry).expand()) <= bound, entry
