"""The stored form of every format: what localmla reads back, and what other libraries do."""

import json
import re

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import localmla
from localmla.checkpoint.reader import Checkpoint
from localmla.formats.format import FP8, NF4, W8A8, WHOLE_ROW, Format
from localmla.quant.compressed import quantization_config, tensors_of
from tests.support.compare import typical_error
from tests.support.sources import (
    CASES,
    FIXTURES,
    OUTPUT,
    PACKED_MODEL,
    fixture_tensors,
    inventory_of,
    micro,
    read_all,
    rounded,
    store,
    weights_of,
    write_folder,
)
from tests.support.tiny import logits_of, tiny

INT4, INT8, BF16 = Format("int4", 32), Format("int8", 32), Format("bfloat16")
TOKENS = list(range(3, 250, 9))
GROUPS = st.sampled_from([32, 64, 128, WHOLE_ROW])
SCALES = st.sampled_from(["bfloat16", "float16", "float32"])
FORMATS = st.one_of(
    st.builds(
        Format,
        st.sampled_from(["int4", "int8"]),
        GROUPS,
        SCALES,
        band=st.just(1),
        zeros=st.booleans(),
        ordered=st.booleans(),
    ),
    st.builds(FP8._replace, group=st.sampled_from([32, 128]), band=st.sampled_from([1, 48, 128])),
    st.sampled_from([W8A8, FP8._replace(group=WHOLE_ROW, band=1), NF4, BF16]),
)


def matrices_of(config, format_of):
    """`format_of` is asked about attention, MLPs and experts."""
    return {
        e: rounded(
            weights_of(e), format_of(e) if e.role in ("attention", "mlp", "expert") else BF16
        )
        for e in inventory_of(config)
    }


@settings(max_examples=30, phases=[Phase.generate])
@given(FORMATS, FORMATS, FORMATS)
def test_any_formats_are_read_back(tmp_path_factory, attention, first, second):
    config = micro("mixtral", hidden_size=128, intermediate_size=192, num_hidden_layers=2)
    matrices = matrices_of(
        config,
        lambda e: attention if e.role == "attention" else first if "s.0.b" in e.name else second,
    )
    checkpoint = Checkpoint(store(tmp_path_factory.mktemp("stored") / "model", config, matrices))
    for entry, weights in read_all(checkpoint).items():
        assert torch.equal(weights, matrices[entry].expand())
        assert checkpoint.keeps_values(entry) == matrices[entry].format.quantized
        assert checkpoint.format(entry).element == matrices[entry].format.element
    assert not checkpoint.notices


@pytest.mark.parametrize(
    "format", [W8A8, FP8, NF4._replace(group=32), Format("int4", 64, zeros=True)]
)
def test_ragged_edges_are_read_back_in_the_same_format(format, tmp_path):
    config = micro("minicpm3", hidden_size=160, intermediate_size=224, qk_rope_head_dim=6)
    matrices = matrices_of(config, lambda _: format)
    embedding = inventory_of(config).embedding  # its scheme also fits the matrices of width 32
    matrices[embedding] = rounded(weights_of(embedding), INT8)
    checkpoint = Checkpoint(store(tmp_path / "model", config, matrices))
    for entry, weights in read_all(checkpoint).items():
        assert checkpoint.format(entry) == matrices[entry].format
        assert torch.equal(weights, matrices[entry].expand())


def test_zeros_and_orders_are_stored_as_compressed_tensors_stores_them(tmp_path):
    theirs = fixture_tensors("compressed-g_idx")
    config = {**PACKED_MODEL, "quantization_config": CASES["compressed-g_idx"]["config"]}
    ours = tensors_of(OUTPUT, Checkpoint(write_folder(tmp_path, config, theirs)).matrix(OUTPUT))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_int4_recipe_keeps_its_config():
    checkpoint = Checkpoint(FIXTURES.parent / "format-1")
    config = quantization_config(
        {entry: checkpoint.format(entry) for entry in checkpoint.inventory}
    )
    assert json.dumps(config) == json.dumps(checkpoint.config.values["quantization_config"])


def test_each_matrix_is_the_target_of_its_own_group_alone():
    inventory = inventory_of(tiny("v2-lite", num_hidden_layers=12))
    formats = {
        entry: (INT4, BF16, INT8)[int(entry.name.split(".")[2]) % 3]
        for entry in inventory
        if entry.role in ("attention", "mlp", "expert")
    }
    groups = quantization_config(formats)["config_groups"].values()
    for entry, format in formats.items():
        bits = [
            group["weights"]["num_bits"]
            for group in groups
            if any(re.match(target.removeprefix("re:"), entry.name) for target in group["targets"])
        ]
        assert bits == [format.bits] * format.quantized


def stored_model(folder, shape, format_of):
    config = tiny(shape, hidden_size=128, intermediate_size=128, num_hidden_layers=2)
    config.update({key: 128 for key in ("q_lora_rank", "kv_lora_rank") if config.get(key)})
    config.update({"v_head_dim": 32} if "v_head_dim" in config else {})
    return store(folder / "model", config, matrices_of(config, format_of))


def transformers_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return logits_of(model, TOKENS)


@pytest.mark.parametrize(
    ("shape", "format_of", "bound"),
    [
        ("minicpm3", lambda _: W8A8, 0.04),
        ("minicpm3", lambda _: FP8, 0.08),  # it rounds activations to fp8 too
        ("minicpm3", lambda _: NF4, 0.03),
        ("minicpm3", lambda _: INT4._replace(zeros=True, scale="float16"), 0.03),
        ("v2-lite", lambda e: INT8 if e.role == "expert" or "s.0." in e.name else INT4, 0.05),
    ],
)
def test_transformers_runs_the_same_model(shape, format_of, bound, tmp_path):
    folder = stored_model(tmp_path, shape, format_of)
    with localmla.load(folder, device="cpu", context=256) as model:
        assert typical_error(model.logits(TOKENS), transformers_logits(folder)) < bound


@pytest.mark.parametrize(
    ("shape", "format_of", "named"),
    [
        ("mixtral", lambda e: INT8 if "layers.1" in e.name else INT4, "conversion"),
        ("mixtral", lambda e: INT8 if e.name.endswith("w2") else INT4, "conversion"),
        ("mixtral", lambda e: NF4 if e.role == "expert" else INT8, "conversion"),
        ("mixtral", lambda _: INT4._replace(zeros=True), "conversion"),
        ("mixtral", lambda _: INT4._replace(ordered=True), "actorder"),
        ("granite", lambda _: INT4, "run with localmla"),
        ("granite", lambda _: BF16, "run with localmla"),
    ],
)
def test_transformers_stops_at_what_it_would_misread(shape, format_of, named, tmp_path):
    folder = stored_model(tmp_path, shape, format_of)
    assert read_all(Checkpoint(folder))
    with pytest.raises((RuntimeError, ValueError), match=named):
        transformers_logits(folder)
