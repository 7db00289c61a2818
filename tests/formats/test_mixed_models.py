"""Whole models whose jointly multiplied matrices differ in format. Each keeps the one it has."""

import dataclasses
import re

import pytest
import torch
import transformers

from localmla.checkpoint.layouts import joined
from localmla.checkpoint.manifest import read_manifest
from localmla.checkpoint.reader import Checkpoint
from localmla.engine import startup
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.formats.format import FP8, NF4, W8A8, Format
from localmla.quant.recipe import Recipe, Rule
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from tests.engine import test_offload
from tests.faults.support import add_tokenizer
from tests.kernels.parts import BF16, INT4, INT8
from tests.quant.test_calibration import TEXT, calibrated
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.expanded import Expanded
from tests.support.exporting import TOKENS, exported, fp32_logits
from tests.support.shapes import formats
from tests.support.sources import inventory_of, rounded, store, weights_of
from tests.support.tiny import logits_of, tiny

ORDERED = Format("int4", 32, "float16", zeros=True, ordered=True)
# The first pattern that the end of a name matches gives its format.
MIXED = {
    r"0\.self_attn\.[qkv]_proj|kv_b_proj|shared_experts\.(gate|up|down)_proj": ORDERED,
    r"q_proj": INT4,
    r"v_proj|kv_a_proj_with_mqa": W8A8,
    r"experts\.1\.(w3|up_proj)": BF16,
    r"experts\.2\.(w1|gate_proj)": NF4,
    r"experts\.2\.(w2|down_proj)": ORDERED,
    r"experts\.3\.(w1|gate_proj)": FP8,
    r"w3|up_proj": INT8,
    r"": INT4,
}


def mixed_model(folder, shape):
    config = tiny(shape, num_hidden_layers=2, intermediate_size=64, vocab_size=261)
    config |= {key: 64 for key in ("moe_intermediate_size", "kv_lora_rank") if config.get(key)}
    matrices = {}
    for entry in inventory_of(config):
        format = next(f for pattern, f in MIXED.items() if re.search(f"({pattern})$", entry.name))
        matrix = rounded(weights_of(entry), BF16 if entry.role in ("vector", "router") else format)
        if matrix.order is not None and entry.name.endswith(("k_proj", "up_proj")):
            matrix = dataclasses.replace(matrix, order=matrix.order.flip(0))
        matrices[entry] = matrix
    return add_tokenizer(store(folder / "mixed", config, matrices)), matrices


def logits(source, on_disk=False):
    footprint = Footprint.of(source.architecture, source.format)
    plan = Plan(64, 1, 64, "float32", 0 if on_disk else footprint.experts, int(on_disk))
    runner = startup.load_runner(source, footprint, plan, Options(threads=1), Reporter())
    return Engine(runner).logits(TOKENS, 20)


@pytest.mark.parametrize("shape", ["mixtral", "v2-lite"])
def test_each_matrix_runs_as_it_is_stored_in_ram_and_from_disk(shape, tmp_path):
    folder, matrices = mixed_model(tmp_path, shape)
    checkpoint = Checkpoint(folder)
    assert not checkpoint.notices
    for entry, matrix in matrices.items():
        assert checkpoint.format(entry)[:2] == matrix.format[:2], entry.name
    expected = logits(Expanded(checkpoint))
    assert typical_error(logits(checkpoint), expected) < 0.03
    assert typical_error(logits(checkpoint, on_disk=True), expected) < 0.03


def test_neighbours_in_one_format_still_share_a_product():
    query, key, value = inputs = inventory_of(tiny("mixtral")).mixer_inputs(0)

    def heights(*formats):
        return [
            layout.rows for layout in joined(inputs, dict(zip(inputs, formats, strict=True)).get)
        ]

    assert heights(INT4, INT4, INT8) == [query.shape[0] + key.shape[0], value.shape[0]]
    assert len(heights(ORDERED, ORDERED, ORDERED)) == 1
    assert len(heights(*[ORDERED._replace(order_differs=True)] * 3)) == 3


def test_a_copy_keeps_and_declares_them_and_an_export_opens_in_transformers(tmp_path):
    source, _ = mixed_model(tmp_path, "mixtral")
    localmla_here("quantize", source, "--out", copy := tmp_path / "copy", "--json").json()
    before, after, manifest = Checkpoint(source), Checkpoint(copy), read_manifest(copy)
    groups = after.config.values["quantization_config"]["config_groups"].values()
    for entry in before.inventory:
        if (format := before.format(entry)).quantized:
            assert after.format(entry) == manifest.format_of(entry) == format
            assert torch.equal(after.matrix(entry).expand(), before.matrix(entry).expand())
            bits = [
                group["weights"]["num_bits"]
                for group in groups
                if any(re.match(target[3:], entry.name) for target in group["targets"])
            ]
            assert bits == ([] if format.element == "nf4" else [format.bits])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported(copy))
    assert typical_error(logits_of(theirs, TOKENS), fp32_logits(copy)) < 0.05


def test_a_recipe_may_part_them_and_calibration_rounds_those_in_int4(tiny_original, tmp_path):
    rules = Rule("int8", tensors=("gate_proj",)), Rule("int4", tensors=("kv_a_proj_with_mqa",))
    recipe, checkpoint = Recipe(rules=rules), Checkpoint(tiny_original)
    recipe.check(checkpoint.architecture)
    (text := tmp_path / "text.txt").write_text(TEXT)
    wanted, matrices = calibrated(tiny_original, recipe, text)
    assert {entry.name.rpartition(".")[2] for entry in matrices} == {
        "up_proj",
        "down_proj",
        "kv_a_proj_with_mqa",
    }
    rounded = {entry: matrix.expand() for entry, matrix in matrices.items()}
    for layer in range(len(checkpoint.architecture.layers)):
        for mlp in (mlp for mlp in checkpoint.inventory.mlps(layer) if mlp.up in rounded):
            # Balancing has moved a factor from each row of up to that column of down.
            up = checkpoint.matrix(mlp.up).expand()
            factors = up.square().sum(1) / (up * rounded[mlp.up]).sum(1)
            rounded[mlp.up] *= factors[:, None]
            rounded[mlp.down] /= factors
    for entry, matrix in matrices.items():
        weights = checkpoint.matrix(entry).expand()
        plain = error(quantize(weights, wanted[entry]).expand(), weights)
        assert matrix.format == wanted[entry] and error(rounded[entry], weights) < 1.5 * plain


@pytest.fixture
def offloaded(monkeypatch):
    plain = test_offload.source

    def source(**changes):
        weights = plain(**changes)
        return type(weights)(weights.architecture, formats(weights.architecture, "mixed"))

    monkeypatch.setattr(test_offload, "source", source)
    gpu, offload = test_offload.offloaded(1, pcie_share=0.7)
    assert all(len(experts.layouts.distinct) == 2 for experts in offload.pool.in_ram)
    yield gpu, offload
    offload.close()


def test_offloaded_decode(offloaded):
    gpu, offload = offloaded
    offload.decode.announce(1)
    test_offload.check_layers(gpu, offload, offload.decode, 1)


def test_offloaded_prefill(offloaded):
    gpu, offload = offloaded
    test_offload.check_layers(gpu, offload, offload.prefill, 12)
    assert offload.prefill.streamed_experts
