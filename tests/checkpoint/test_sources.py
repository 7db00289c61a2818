"""Quantized checkpoints, as each format's own library writes them and expands them again."""

import contextlib
import json
import types

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import localmla
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import open_tensors
from localmla.errors import ModelError
from localmla.formats.format import FP8, NF4, WHOLE_ROW, Format
from tests.support.cli import localmla_here
from tests.support.compare import error, typical_error
from tests.support.sources import (
    ANY_JSON,
    CASES,
    OUTPUT,
    PACKED_MODEL,
    digest,
    fixture_tensors,
    inventory_of,
    micro,
    read_all,
    weights_of,
    write_folder,
)

INVENTORY = inventory_of(PACKED_MODEL)
HALF_INT4 = Format("int4", 32, "float16")


def opened(folder, quantization, tensors, config=PACKED_MODEL):
    return Checkpoint(
        write_folder(folder, {**config, "quantization_config": quantization}, tensors)
    )


@pytest.mark.parametrize(
    ("case", "format"),
    [
        ("awq-gemm-whole", HALF_INT4._replace(zeros=True)),
        ("awq-gemv", HALF_INT4._replace(zeros=True)),
        ("autogptq-4-desc_act-whole", HALF_INT4._replace(zeros=True, ordered=True)),
        ("autogptq-4-sym", HALF_INT4),
        ("autogptq-8-channel", Format("int8", WHOLE_ROW, "float16", zeros=True)),
        ("autogptq-3-sym-desc_act", HALF_INT4._replace(ordered=True)),
        ("gptqmodel-4-v1", HALF_INT4._replace(zeros=True)),
        ("gptqmodel-4-v2", HALF_INT4._replace(zeros=True)),
        ("gptqmodel-3-v1", HALF_INT4._replace(zeros=True)),
        ("gptqmodel-2-v1", HALF_INT4._replace(group=64, zeros=True)),
        ("compressed-g_idx", HALF_INT4._replace(zeros=True, ordered=True)),
    ],
)
def test_weights_keep_the_values_that_their_tool_gives(case, format, tmp_path):
    checkpoint = opened(tmp_path, CASES[case]["config"], fixture_tensors(case))
    kept = {e: w for e, w in read_all(checkpoint).items() if checkpoint.keeps_values(e)}
    assert {entry.name: digest(weights) for entry, weights in kept.items()} == CASES[case][
        "digests"
    ]
    assert {checkpoint.format(entry) for entry in kept} == {format} and not checkpoint.notices


@pytest.mark.parametrize("case", ["awq-gemm-whole", "autogptq-4-desc_act-whole"])
def test_quantize_stores_them_unchanged_and_the_kernels_run_them(case, tmp_path):
    weights = read_all(opened(tmp_path / "source", CASES[case]["config"], fixture_tensors(case)))
    result = localmla_here("quantize", tmp_path / "source", "--out", tmp_path / "out")
    assert result.status == 0, result.err
    stored = {e.name: digest(w) for e, w in read_all(Checkpoint(tmp_path / "out")).items()}
    assert CASES[case]["digests"].items() <= stored.items()
    floats = {f"{e.name}.weight": w for e, w in weights.items() if e.role != "vector"}
    logits = []
    for folder in tmp_path / "out", write_folder(tmp_path / "floats", PACKED_MODEL, floats):
        with localmla.load(folder, device="cpu", context=256) as model:
            logits.append(model.logits(list(range(8))))
    assert typical_error(*logits) < 0.03


@given(st.sampled_from(sorted(CASES)), st.data(), ANY_JSON)
def test_any_setting_is_read_or_refused(tmp_path_factory, case, data, value):
    config = holder = json.loads(json.dumps(CASES[case]["config"]))
    if "config_groups" in config and data.draw(st.booleans()):
        holder = config["config_groups"]["group_0"]["weights"]
    holder[data.draw(st.sampled_from([*holder, "dynamic", "strategy"]))] = value
    with contextlib.suppress(ModelError):
        assert read_all(opened(tmp_path_factory.mktemp("any"), config, fixture_tensors(case)))


def test_groups_of_16_are_read_as_floats(tmp_path):
    case = "autogptq-4-group-16"
    tensors = fixture_tensors(case)
    checkpoint = opened(tmp_path, CASES[case]["config"], tensors)
    words, scales, index = (tensors[f"{OUTPUT.name}.{k}"] for k in ("qweight", "scales", "g_idx"))
    codes = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    expected = ((codes - 8) * scales[index].float()).T
    assert digest(expected) == CASES[case]["digests"][OUTPUT.name]
    assert torch.equal(checkpoint.matrix(OUTPUT).codes, expected.bfloat16())
    assert not checkpoint.keeps_values(OUTPUT) and "group size" in checkpoint.notices[0]


@pytest.mark.parametrize(
    ("case", "name", "settings"),
    [
        ("awq-gemv", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMV"}),
        ("autogptq-4-sym", "quantize_config.json", {"bits": 4, "group_size": 32}),
    ],
)
def test_settings_in_a_file_of_their_own(case, name, settings, tmp_path):
    with pytest.raises(ModelError, match="no config says"):
        opened(tmp_path, None, fixture_tensors(case))
    (tmp_path / name).write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    assert (
        digest(Checkpoint(tmp_path).matrix(OUTPUT).expand()) == CASES[case]["digests"][OUTPUT.name]
    )


def test_gptq_with_exceptions_for_some_modules(tmp_path):
    case = "gptqmodel-2-v1"
    dynamic = {"+:.*o_proj": {"bits": 2, "group_size": 64}, "-:.*gate": False}
    config = {**CASES["gptqmodel-4-v1"]["config"], "dynamic": dynamic}
    matrix = opened(tmp_path, config, fixture_tensors(case)).matrix(OUTPUT)
    assert digest(matrix.expand()) == CASES[case]["digests"][OUTPUT.name]


def test_opening_reads_no_weights(tmp_path):
    opened(tmp_path, CASES["awq-gemm-whole"]["config"], fixture_tensors("awq-gemm-whole"))
    tensors = {n: t._replace(read=None, span=n) for n, t in open_tensors(tmp_path).items()}
    parts = {f"{OUTPUT.name}.{part}" for part in ("qweight", "qzeros", "scales")}
    assert Checkpoint(tmp_path, tensors).spans_of(OUTPUT) == parts


@pytest.mark.parametrize(
    ("case", "part", "value", "settings", "named"),
    [
        ("autogptq-4-desc_act-whole", "g_idx", 2, {}, "o_proj has a g_idx"),
        ("autogptq-4-desc_act-whole", "g_idx", -1, {}, "o_proj has a g_idx"),
        ("compressed-g_idx", "weight_g_idx", 7, {}, "o_proj has a g_idx"),
        ("autogptq-4-sym", "g_idx", 1, {}, "desc_act is false"),
        ("autogptq-4-sym", None, 0, {"checkpoint_format": "gptq_v2"}, "says symmetric"),
        ("autogptq-4-sym", None, 0, {"bits": 8}, "none of the config's schemes"),
        ("autogptq-4-sym", None, 0, {"bits": 5}, "2, 3, 4 or 8"),
        ("autogptq-4-sym", None, 0, {"checkpoint_format": "marlin"}, "marlin"),
        ("autogptq-4-sym", "bias", 1, {}, "o_proj.bias has no place"),
        ("awq-gemv", "scales", torch.nan, {}, "o_proj has a NaN"),
        ("awq-gemv", None, 0, {"version": "gemm"}, "qweight has the shape|qzeros has the shape"),
        ("awq-gemv", None, 0, {"version": "gemv_fast"}, "gemv_fast"),
        ("compressed-g_idx", None, 0, {"transform_config": {"config_groups": 1}}, "unrotated"),
    ],
)
def test_files_at_odds_with_themselves(case, part, value, settings, named, tmp_path):
    tensors = fixture_tensors(case)
    if part:
        tensors[f"{OUTPUT.name}.{part}"].view(-1)[0] = value
    with pytest.raises(ModelError, match=named):
        read_all(opened(tmp_path, {**CASES[case]["config"], **settings}, tensors))


def compressed(entry, storage, **weights):
    """A config group, the module's tensors, and the weights that the library makes of them."""
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=storage)
    args, (rows, columns) = scheme.weights, entry.shape
    band, group = args.block_structure or (1, args.group_size or columns)
    grid = (1,) if args.strategy == "tensor" else (-(-rows // band), -(-columns // group))
    half = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    state = {"weight": weights_of(entry).float(), "weight_scale": (1 + torch.rand(grid)) / 4 / half}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(storage)
    state = compressor.compress(state, scheme)
    tensors = {f"{entry.name}.{name}": tensor for name, tensor in state.items()}
    tensors[f"{entry.name}.input_scale"] = torch.ones(1)
    return scheme.model_dump(mode="json"), tensors, compressor.decompress(state, scheme)["weight"]


def open_compressed(folder, config, *modules):
    groups = {f"group_{n}": module[0] for n, module in enumerate(modules)}
    quantization = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    tensors = {name: tensor for module in modules for name, tensor in module[1].items()}
    return opened(folder, {**quantization, "config_groups": groups}, tensors, config)


PACK, INT, FLOAT = "pack-quantized", "int-quantized", "float-quantized"
WIDE_MODEL = micro("minicpm3", hidden_size=160, intermediate_size=192)
WIDE = inventory_of(WIDE_MODEL).dense_mlp(0).down


@pytest.mark.parametrize(
    ("storage", "weights", "element", "group"),
    [
        (PACK, {"num_bits": 4, "group_size": 64}, "int4", 64),
        (PACK, {"num_bits": 4, "group_size": 96, "symmetric": False}, "int4", 32),
        (PACK, {"num_bits": 8, "strategy": "channel", "symmetric": False}, "int8", WHOLE_ROW),
        (PACK, {"num_bits": 3, "group_size": 32, "symmetric": False}, "int4", 32),
        (PACK, {"num_bits": 6, "group_size": 192}, "int8", WHOLE_ROW),
        (INT, {"strategy": "channel"}, "int8", WHOLE_ROW),
        (INT, {"strategy": "tensor", "symmetric": False}, "int8", WHOLE_ROW),
        (INT, {"num_bits": 4, "group_size": 32, "symmetric": False}, "int8", 32),
        (FLOAT, {"type": "float", "strategy": "tensor"}, "fp8", WHOLE_ROW),
        (FLOAT, {"type": "float", "strategy": "channel"}, "fp8", WHOLE_ROW),
        (FLOAT, {"type": "float", "strategy": "block", "block_structure": [128, 128]}, "fp8", 128),
    ],
)
def test_compressed_tensors(storage, weights, element, group, tmp_path):
    module = compressed(WIDE, storage, **weights)
    checkpoint = open_compressed(tmp_path, WIDE_MODEL, module)
    assert torch.equal(read_all(checkpoint)[WIDE], module[2])
    assert checkpoint.format(WIDE)[:2] == (element, group) and checkpoint.keeps_values(WIDE)


def test_matrices_multiplied_together_keep_their_formats_and_values(tmp_path):
    query, key, value = INVENTORY.mixer_inputs(0)
    modules = {
        query: compressed(query, PACK, num_bits=4, group_size=32, symmetric=False),
        key: compressed(key, INT, strategy="tensor"),
        value: compressed(value, PACK, num_bits=4, group_size=64),
    }
    checkpoint = open_compressed(tmp_path, PACKED_MODEL, *modules.values())
    weights = read_all(checkpoint)
    formats = [checkpoint.format(entry)[:2] for entry in modules]
    assert formats == [("int4", 32), ("int8", WHOLE_ROW), ("int4", 64)] and not checkpoint.notices
    for entry, module in modules.items():
        assert torch.equal(weights[entry], module[2]) and checkpoint.keeps_values(entry)


@pytest.mark.parametrize(
    ("config", "pick", "because"),
    [
        (PACKED_MODEL, lambda inventory: inventory.router(0)[0], "routers"),
        (micro("minicpm3", intermediate_size=43), lambda i: i.dense_mlp(0).down, "width"),
    ],
)
def test_what_the_kernels_cannot_take_is_read_as_floats(config, pick, because, tmp_path):
    entry = pick(inventory_of(config))
    module = compressed(entry, PACK, num_bits=4, strategy="channel", symmetric=False)
    checkpoint = open_compressed(tmp_path, config, module)
    weights = checkpoint.matrix(entry).codes
    assert torch.equal(weights, module[2].to(weights.dtype)) and not checkpoint.keeps_values(entry)
    [notice] = checkpoint.notices
    assert because in notice and entry.name in notice


def test_orders_that_differ_for_one_input(tmp_path):
    case, (gate, up, down) = "autogptq-4-desc_act-whole", INVENTORY.experts(0)[1]
    tensors = fixture_tensors(case)
    before = read_all(opened(tmp_path, CASES[case]["config"], tensors))
    tensors[f"{up.name}.g_idx"] = 1 - tensors[f"{up.name}.g_idx"]
    checkpoint = opened(tmp_path / "changed", CASES[case]["config"], tensors)
    assert torch.equal(checkpoint.matrix(gate).expand(), before[gate]) and not checkpoint.notices
    assert [checkpoint.format(e).order_differs for e in (gate, up, down)] == [True, True, False]


def test_schemes_that_the_shapes_cannot_tell_apart(tmp_path):
    module = compressed(WIDE, PACK, num_bits=4, group_size=96)
    other = {**module[0], "weights": {**module[0]["weights"], "group_size": 128}}
    with pytest.raises(ModelError, match="several of the config's schemes"):
        open_compressed(tmp_path, WIDE_MODEL, module, (other, {}))


def block_fp8(shape, block, exponents=False):
    """The codes, the scales as stored, and the weights."""
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    grid = (*shape[:-2], -(-shape[-2] // block), -(-shape[-1] // block))
    stored = torch.randint(110, 120, grid, dtype=torch.uint8) if exponents else torch.rand(grid)
    scales = 2.0 ** (stored - 127.0) if exponents else stored
    spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)
    return codes, stored, codes.float() * spread[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float8_e8m0fnu])
def test_block_fp8_stays_fp8(dtype, tmp_path):
    codes, scales, weights = block_fp8(WIDE.shape, 128, dtype != torch.float32)
    tensors = {f"{WIDE.name}.weight": codes, f"{WIDE.name}.weight_scale_inv": scales.view(dtype)}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    checkpoint = opened(tmp_path, quantization, tensors, WIDE_MODEL)
    assert checkpoint.format(WIDE) == FP8 and not checkpoint.keeps_values(WIDE)
    assert torch.equal(read_all(checkpoint)[WIDE], weights)
    for nan in (0x7F, 0xFF):
        codes.view(torch.uint8)[5, 7] = nan
        with pytest.raises(ModelError, match="down_proj holds a NaN"):
            read_all(opened(tmp_path / str(nan), quantization, tensors, WIDE_MODEL))


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_as_transformers_writes_it(scale_fmt, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=[32, 64], scale_fmt=scale_fmt)
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=settings))
    tensors = quantizer.convert({f"{WIDE.name}.weight": weights_of(WIDE)})
    checkpoint = opened(tmp_path, settings.to_dict(), tensors, WIDE_MODEL)
    assert checkpoint.format(WIDE) == FP8._replace(band=32, group=64)
    assert error(read_all(checkpoint)[WIDE], weights_of(WIDE)) < 0.03


def test_stacked_fp8_experts_that_part_in_the_middle_of_a_block(tmp_path):
    config = micro("qwen3-30b-a3b", hidden_size=96, moe_intermediate_size=96)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    tensors = load_file(write_folder(tmp_path, config) / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    stacks = []
    for name, rows in ("gate_up_proj", 192), ("down_proj", 96):
        codes, scales, weights = block_fp8((2, rows, 96), 64)
        name = f"model.layers.0.mlp.experts.{name}"
        tensors.update({name: codes, f"{name}_scale_inv": scales})
        stacks.append(weights)
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    weights = read_all(checkpoint)
    for expert, expected in zip(checkpoint.inventory.experts(0), torch.cat(stacks, 1), strict=True):
        assert torch.equal(torch.cat([weights[entry] for entry in expert]), expected)
        assert checkpoint.format(expert.up).element == "fp8"


BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def nf4(entry, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weights_of(entry).float(), quant_type="nf4", **options)
    parts = {f"{entry.name}.weight.{k}": t for k, t in state.as_dict(packed=True).items()}
    state.shape = (state.shape.numel(),)  # its AVX-512 kernel misreads blocks that straddle rows
    return {f"{entry.name}.weight": codes, **parts}, dequantize_4bit(codes, state).view(entry.shape)


@pytest.mark.parametrize(
    ("width", "options", "format"),
    [
        (192, {}, NF4),
        (192, {"compress_statistics": True}, NF4),
        (96, {"compress_statistics": True}, NF4._replace(group=32)),
        (256, {"blocksize": 128, "quant_storage": torch.bfloat16}, NF4._replace(group=128)),
        (42, {}, Format("bfloat16")),
    ],
)
def test_nf4(width, options, format, tmp_path):
    config = {**WIDE_MODEL, "intermediate_size": width}
    entry = inventory_of(config).dense_mlp(0).down
    tensors, expected = nf4(entry, **options)
    checkpoint = opened(tmp_path, BITSANDBYTES, tensors, config)
    assert checkpoint.format(entry) == format and checkpoint.keeps_values(entry) == format.quantized
    assert torch.equal(
        read_all(checkpoint)[entry], expected if format.group else expected.bfloat16()
    )


@pytest.mark.parametrize(
    ("state", "named"),
    [(b"{", "quant_state"), (b'{"shape": [192, 160]}', "shape is"), (b"[1]", "quant_state")],
)
def test_a_damaged_nf4_state(state, named, tmp_path):
    name = f"{WIDE.name}.weight.quant_state.bitsandbytes__nf4"
    tensors = {**nf4(WIDE)[0], name: torch.tensor(list(state), dtype=torch.uint8)}
    with pytest.raises(ModelError, match=named):
        read_all(opened(tmp_path, BITSANDBYTES, tensors, WIDE_MODEL))
