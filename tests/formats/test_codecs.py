"""A format is a codec for each back end and a row in each table. Without them it is refused."""

import json
import shutil
from typing import get_args

import pytest
import torch

import localmla
from localmla.checkpoint.inventory import Entry
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.cpu.views import native
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.errors import ModelError
from localmla.formats.blocks import BLOCKS
from localmla.formats.codecs import CODECS
from localmla.formats.codecs.base import Codec
from localmla.formats.codecs.integer import Int4
from localmla.formats.format import ELEMENTS, Float, Format, Traits
from localmla.quant.compressed import tensors_of
from localmla.quant.random_weights import RandomWeights
from localmla.quant.rounding import quantize
from localmla.reporting import Reporter
from tests.faults.support import EVERY_FORMAT
from tests.kernels import parts
from tests.kernels.test_experts import check_feed_forward
from tests.kernels.test_products import check_products
from tests.support.backends import triton_backend
from tests.support.compare import error
from tests.support.sources import inventory_of, micro

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from localmla.engine.kernels.gpu import codecs as gpu_codecs  # noqa: E402
from localmla.engine.kernels.gpu.codecs.base import Codec as GpuCodec  # noqa: E402
from localmla.engine.kernels.gpu.codecs.base import byte_table, look_up  # noqa: E402

# A made-up element, with four bits that pick one of these levels.
LEVELS = (0, 1, 2, 3, 5, 8, 13, 21, -34, -21, -13, -8, -5, -3, -2, -1)
TABLE = byte_table(bytes(128 + level for level in LEVELS))


class Fibonacci(Codec):
    random_rms = 13.0
    pack, unpack = Int4.pack, Int4.unpack

    def levels(self, codes):
        return torch.tensor(LEVELS, device=codes.device).float()[codes.int()]


@triton.jit
def unpack_fibonacci(words, PLANE: tl.constexpr):
    spread = words >> 4 * PLANE & 0x0F0F0F0F
    pairs = spread | spread >> 4
    return look_up(pairs & 0xFF | pairs >> 8 & 0xFF00, TABLE)


def add_element(monkeypatch, name):
    monkeypatch.setitem(ELEMENTS, name, Traits(32, 16, integer=True))
    monkeypatch.setitem(CODECS, name, Fibonacci())
    return Format(name, 32)


def test_every_table_has_every_element():
    assert set(native.Element.__members__) == set(ELEMENTS)
    assert {*CODECS, *BLOCKS} == set(gpu_codecs.CODECS) == set(ELEMENTS) - set(get_args(Float))


@pytest.mark.parametrize("element", CODECS)
def test_codes_survive_packing_and_random_ones_have_the_stated_size(element):
    codec, format = CODECS[element], Format(element, 32)
    noise = torch.randint(-(2**31), 2**31, (64, 192), dtype=torch.int32)
    words = codec.random_words(noise)
    codes = codec.unpack(words)
    assert codes.shape[1] * format.bits == 192 * 32 and torch.equal(codec.pack(codes), words)
    assert not codec.has_nan(words)
    assert codec.levels(codes).square().mean().sqrt() == pytest.approx(codec.random_rms, rel=0.08)


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_unpack_is_all_that_triton_needs_for_small_integers(monkeypatch, tokens):
    format, backend = add_element(monkeypatch, "fibonacci"), triton_backend()
    monkeypatch.setitem(gpu_codecs.CODECS, "fibonacci", GpuCodec(unpack_fibonacci, zero=128))
    check_products(backend, tokens, 19, 96, format)
    check_feed_forward(backend, tokens, 64, (32, format), None)
    table = parts.matrix(9, 64, format, backend.device)
    rows = torch.arange(tokens, dtype=torch.int32, device=backend.device)
    assert error(backend.kernels.embed(table, rows, 1.0), table.expand()[:tokens]) < 1e-6


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("name", ["C++", "Triton"])
def test_kernels_without_its_codec_refuse_an_element(monkeypatch, name, tokens):
    format = add_element(monkeypatch, "unheard-of")
    kernels, device = CpuKernels(1), torch.device("cpu")
    if name == "Triton":
        kernels, device, _ = triton_backend()
    matrix, norm = parts.matrix(8, 64, format, device), parts.norm(64, device)
    x = torch.randn(tokens, 64, device=device)
    assert ReferenceKernels().project(x, matrix, norm).isfinite().all()
    with pytest.raises(ModelError) as refusal:
        kernels.project(x, matrix, norm)
    assert f"unheard-of, which the {name} kernels" in str(refusal.value)


def test_a_model_is_refused_at_load_before_any_weight_is_read(monkeypatch):
    format = add_element(monkeypatch, "unheard-of")
    architecture = inventory_of(micro("mixtral")).architecture
    source = RandomWeights(architecture, lambda e: format if e.role == "expert" else parts.BF16)
    source.matrix = None
    with pytest.raises(ModelError, match="unheard-of"):
        start_engine(source, Options("cpu", context=64), Reporter())


def test_nothing_else_takes_an_element_for_another(monkeypatch):
    with pytest.raises(ModelError, match="unheard-of"):
        Format("unheard-of", 32).stored_bytes(8, 64)
    matrix = parts.matrix(8, 64, add_element(monkeypatch, "unheard-of"), "cpu")
    with pytest.raises(ModelError, match="unheard-of"):
        tensors_of(Entry("lm_head", (8, 64), "head"), matrix)
    with pytest.raises(localmla.InputError, match="cannot make it"):
        quantize(matrix.expand(), matrix.format)
    monkeypatch.delitem(CODECS, "unheard-of")
    with pytest.raises(ModelError, match="unheard-of"):
        matrix.expand()


def test_a_folder_that_names_an_unknown_element_is_refused(tmp_path):
    path = shutil.copytree(EVERY_FORMAT, tmp_path / "model") / "localmla.json"
    manifest = json.loads(path.read_text())
    next(iter(manifest["formats"].values()))["element"] = "unheard-of"
    path.write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match="unheard-of"):
        localmla.load(path.parent, device="cpu")


def test_a_changed_codec_does_not_find_the_old_kernel_in_tritons_cache():
    def low(words, PLANE: tl.constexpr):
        return words & 1

    first = triton.JITFunction(low)

    def low(words, PLANE: tl.constexpr):
        return words & 3

    assert repr(GpuCodec(first)) == repr(GpuCodec(first)) != repr(GpuCodec(triton.JITFunction(low)))
