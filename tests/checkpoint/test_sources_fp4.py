"""fp4 and its kin, as each maker's tool packs them and expands them again."""

import json

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from hypothesis import given
from hypothesis import strategies as st

import localmla
from localmla.checkpoint.packings import nibbles
from localmla.checkpoint.reader import Checkpoint
from localmla.checkpoint.shards import open_tensors
from localmla.errors import ModelError
from localmla.formats.format import Format
from tests.support.compare import typical_error
from tests.support.fp4 import compressed, compressed_module, exact_digest, write_case
from tests.support.sources import (
    FP4_CASES,
    OUTPUT,
    PACKED_MODEL,
    fixture_tensors,
    inventory_of,
    micro,
    read_all,
    write_folder,
)

INVENTORY = inventory_of(PACKED_MODEL)
QUERY, KEY, VALUE = INVENTORY.mixer_inputs(0)
GATE, UP, DOWN = INVENTORY.expert(0, 0)
STACK = f"{INVENTORY.block(0)}.experts"
NVFP4 = Format.of_blocks("nvfp4")


def digests(checkpoint):
    """NVFP4's tools give bf16. In fp32 the order of its two products shows in the last bit."""
    return {
        entry.name: exact_digest(w.bfloat16() if checkpoint.format(entry) == NVFP4 else w)
        for entry, w in read_all(checkpoint).items()
        if checkpoint.keeps_values(entry)
    }


@pytest.mark.parametrize("case", FP4_CASES)
def test_weights_keep_the_values_that_their_tool_gives(case, tmp_path):
    assert digests(Checkpoint(write_case(tmp_path, case))) == FP4_CASES[case]["digests"]


@pytest.mark.parametrize("case", FP4_CASES)
@pytest.mark.parametrize("stub", [None, {"quant_algo": "NVFP4"}, {"quant_method": "mxfp8"}])
def test_the_tensors_decide_where_the_config_says_little_or_nothing(case, stub, tmp_path):
    write_folder(tmp_path, {**PACKED_MODEL, "quantization_config": stub}, fixture_tensors(case))
    assert digests(Checkpoint(tmp_path)) == FP4_CASES[case]["digests"]


def check_logits(tmp_path, config, tensors, weights):
    floats = {f"{e.name}.weight": w for e, w in weights.items() if e.role != "vector"}
    write_folder(tmp_path / "packed", config, tensors)
    write_folder(tmp_path / "floats", config, floats)
    with (
        localmla.load(tmp_path / "packed", device="cpu", context=256) as packed,
        localmla.load(tmp_path / "floats", device="cpu", context=256) as plain,
    ):
        for tokens in [5, 2], [*range(8)] * 3:  # these stream the rows, and those take panels
            assert typical_error(packed.logits(tokens), plain.logits(tokens)) < 0.03


@pytest.mark.parametrize("case", FP4_CASES)
def test_the_kernels_run_them_in_place(case, tmp_path):
    weights = read_all(Checkpoint(write_case(tmp_path, case)))
    check_logits(tmp_path, PACKED_MODEL, fixture_tensors(case), weights)


@pytest.mark.parametrize("preset", ["MXFP4", "NVFP4", "MXFP8"])
def test_mla_shared_experts_and_the_tables_run_in_them_too(preset, tmp_path):
    sizes = ("hidden_size", "moe_intermediate_size", "kv_lora_rank", "q_lora_rank")
    config = micro("v3", **dict.fromkeys(sizes, 64), v_head_dim=32)
    entries = [entry for entry in inventory_of(config) if entry.role not in ("vector", "router")]
    _, tensors, weights = compressed(dict.fromkeys(entries, preset))
    check_logits(tmp_path, config, tensors, weights)


def test_fp4_is_as_large_in_memory_as_in_its_file(tmp_path):
    checkpoint = Checkpoint(write_case(tmp_path, "modelopt-mixed"))
    sizes = [sum(p.nbytes for p in checkpoint.matrix(e).parts[:2]) for e in (GATE, UP)]
    assert sizes == [64 * 64 * 4.25 / 8, 64 * 64 * 4.5 / 8 + 64 * 4]


@given(st.sampled_from([16, 32]), st.integers(1, 5), st.integers(1, 7), st.integers(0, 99))
def test_the_order_of_nibbles(group, rows, groups, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(16, (rows, groups, group), generator=generator, dtype=torch.uint8)
    neighbours = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1)
    halves = (codes[..., : group // 2] | codes[..., group // 2 :] << 4).flatten(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nibbles, "_BYTES_AT_A_TIME", 40)
        assert torch.equal(nibbles.in_halves(neighbours, group), halves)
        assert torch.equal(nibbles.as_neighbours(halves, group), neighbours)


def in_float64(entry, tensors):
    parts = ("packed", "scale", "global_scale")
    codes, scales, divisor = (tensors[f"{entry.name}.weight_{part}"] for part in parts)
    levels = unpack_fp4_from_uint8(codes, *entry.shape).double()
    return levels * scales.double().repeat_interleave(16, 1) / divisor


@pytest.mark.parametrize("stacked", [False, True])
def test_each_matrix_keeps_a_factor_of_its_own_in_float32(stacked, tmp_path):
    experts = INVENTORY.experts(0)
    if stacked:  # the gate and up of a stack share one
        experts = [(g._replace(shape=(128, 64)), down) for g, _, down in experts]
    own = {
        n: t for x in experts for e in x for n, t in compressed_module(e, "NVFP4").tensors.items()
    }
    assert len({t.item() for n, t in own.items() if "weight_global" in n}) > 2
    tensors = own
    if stacked:
        tensors = {
            f"{STACK}.{stack}{part}": torch.stack(
                [own[f"{x[n].name}.weight{part}"] for x in experts]
            )
            for n, stack in enumerate(("gate_up_proj", "down_proj"))
            for part in ("_packed", "_scale", "_global_scale")
        }
    weights = read_all(Checkpoint(write_folder(tmp_path, PACKED_MODEL, tensors)))
    ours = torch.cat([weights[entry] for expert in INVENTORY.experts(0) for entry in expert])
    exact = torch.cat([in_float64(entry, own) for expert in experts for entry in expert])
    assert torch.allclose(ours.double(), exact, rtol=2**-23, atol=0)


@pytest.mark.parametrize("width", [16, 96, 112])
def test_nvfp4_in_a_width_that_64_does_not_divide(width, tmp_path):
    config = micro("minicpm3", intermediate_size=width)
    entry = inventory_of(config).dense_mlp(0).down
    module = compressed_module(entry, "NVFP4")
    checkpoint = Checkpoint(write_folder(tmp_path, config, module.tensors))
    exact = in_float64(entry, module.tensors)
    assert torch.allclose(checkpoint.matrix(entry).codes.double(), exact, rtol=2**-8, atol=0)
    assert checkpoint.keeps_values(entry) and "64 does not divide" in checkpoint.notices[0]


def test_a_router_in_fp4_runs_in_floats(tmp_path):
    module = compressed_module(router := INVENTORY.router(0)[0], "MXFP4")
    checkpoint = Checkpoint(write_folder(tmp_path, PACKED_MODEL, module.tensors))
    assert torch.equal(checkpoint.matrix(router).codes, module.weights.float())


def test_every_exponent_of_mxfp8_is_kept(tmp_path):
    config = micro("minicpm3", intermediate_size=255)
    entry = inventory_of(config).dense_mlp(0).up
    exponents = torch.arange(255, dtype=torch.uint8)[:, None]
    ones = torch.ones(entry.shape).to(torch.float8_e4m3fn)
    tensors = {f"{entry.name}.weight": ones, f"{entry.name}.weight_scale_inv": exponents}
    weights = Checkpoint(write_folder(tmp_path, config, tensors)).matrix(entry).expand()
    assert weights[:, 0].tolist() == [2.0 ** (exponent - 127) for exponent in range(255)]


@pytest.mark.parametrize("case", FP4_CASES)
def test_opening_reads_nothing_and_names_every_byte_that_a_matrix_needs(case, tmp_path):
    stored, read = open_tensors(write_case(tmp_path, case)), []

    def watched(tensor):
        return tensor._replace(read=lambda index: read.append(tensor.span) or tensor.read(index))

    checkpoint = Checkpoint(tmp_path, {name: watched(tensor) for name, tensor in stored.items()})
    for entry in checkpoint.inventory:
        assert not read
        checkpoint.matrix(entry)
        spans = checkpoint.spans_of(entry)
        assert all(any(span.within(whole) == span for span in spans) for whole in read)
        read.clear()


@pytest.mark.parametrize(
    ("case", "name", "value", "named"),
    [
        ("modelopt-nvfp4", f"{UP.name}.weight_scale", 0x7F, "0.w3 has a NaN or negative scale"),
        ("modelopt-nvfp4", f"{OUTPUT.name}.weight_scale", 0xB8, "o_proj has a NaN or negative"),
        ("modelopt-nvfp4", f"{UP.name}.weight_scale_2", torch.nan, "0.w3 has a NaN"),
        ("compressed-fp4", f"{QUERY.name}.weight_global_scale", 0, "q_proj has a NaN or infinite"),
        ("compressed-fp4", f"{QUERY.name}.weight_global_scale", torch.nan, "q_proj has a NaN"),
        ("compressed-fp4", f"{KEY.name}.weight_scale", 0xFF, "k_proj has a NaN"),
        ("compressed-fp4", f"{KEY.name}.weight", 0xFF, "k_proj holds a NaN"),
        ("modelopt-mixed", f"{QUERY.name}.weight_scale", torch.inf, "q_proj has a NaN"),
        ("gpt-oss", f"{STACK}.gate_up_proj_scales", 0xFF, "1.w3 has a NaN"),
        ("deepseek-128", f"{DOWN.name}.scale", 0xFF, "0.w2 has a NaN"),
        ("deepseek-32", f"{QUERY.name}.scale", 0xFF, "q_proj has a NaN"),
    ],
)
def test_a_scale_that_is_no_number_is_named(case, name, value, named, tmp_path):
    tensors = fixture_tensors(case)
    numbers = tensors[name].view(-1)
    (numbers.view(torch.uint8) if numbers.itemsize == 1 else numbers)[-1] = value
    with pytest.raises(ModelError, match=named):
        read_all(Checkpoint(write_case(tmp_path, case, tensors)))


@pytest.mark.parametrize(
    ("case", "name", "change", "named"),
    [
        ("modelopt-nvfp4", f"{UP.name}.weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", f"{UP.name}.weight_scale", None, "w3.weight_scale is missing"),
        ("modelopt-nvfp4", f"{UP.name}.weight_scale", lambda t: t[:, :2], r"scale .* \[64, 2\]"),
        ("modelopt-nvfp4", f"{UP.name}.weight_scale", torch.Tensor.half, "scale is float16"),
        ("modelopt-nvfp4", f"{UP.name}.weight_scale_2", lambda t: t.repeat(2), r"_2 .* \[2\]"),
        ("modelopt-nvfp4", f"{UP.name}.weight", lambda t: t.T, r"w3.weight .* \[32, 64\]"),
        ("modelopt-mixed", f"{VALUE.name}.weight_scale", lambda t: t[:, :1], "scale .* no blocks"),
        ("modelopt-mixed", f"{KEY.name}.weight_scale", lambda t: t[:3], "scale .* no blocks"),
        ("compressed-fp4", f"{QUERY.name}.weight_global_scale", None, "global_scale is missing"),
        ("gpt-oss", f"{STACK}.down_proj_blocks", lambda t: t.flatten(2), r"down_proj.* \[64, 32\]"),
        ("gpt-oss", f"{STACK}.down_proj_scales", lambda t: t[:1], "down_proj_scales has the shape"),
        ("gpt-oss", f"{STACK}.down_proj_scales", None, "down_proj.*scales? is missing"),
        ("deepseek-128", f"{UP.name}.scale", lambda t: t[:32], r"w3.scale .* \[32, 2\]"),
        ("deepseek-32", f"{QUERY.name}.scale", lambda t: t[:, :0], "q_proj.scale .* no blocks"),
    ],
)
def test_a_missing_or_misshapen_part_is_named_on_opening(case, name, change, named, tmp_path):
    tensors = fixture_tensors(case)
    tensor = tensors.pop(name)
    tensors |= {name: change(tensor).contiguous()} if change else {}
    with pytest.raises(ModelError, match=named):
        Checkpoint(write_case(tmp_path, case, tensors))


def test_weights_that_need_their_inputs_smoothed_are_refused(tmp_path):
    tensors = {**fixture_tensors("modelopt-nvfp4"), f"{UP.name}.pre_quant_scale": torch.ones(64)}
    with pytest.raises(ModelError, match="pre_quant_scale has no place"):
        Checkpoint(write_case(tmp_path, "modelopt-nvfp4", tensors))
    config = {**PACKED_MODEL, "quantization_config": {"quant_algo": "NVFP4_AWQ"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"NVFP4_AWQ.*no smoothing"):
        Checkpoint(tmp_path)
