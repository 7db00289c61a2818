"""fp8: a code is an e4m3 float. In decode it meets activations in fp16."""

from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from localmla.engine.kernels.gpu.codecs.base import Codec
from localmla.engine.kernels.gpu.common import INTERPRETED
from localmla.engine.kernels.gpu.fp8 import from_fp8

# Two ways to widen the word $1 to fp16, its first two weights into `a` and the others into `b`:
# by the instruction that sm_89 brought, and by moving bits.
_CONVERT = "mov.b32 {x, y}, $1; cvt.rn.f16x2.e4m3x2 a, x; cvt.rn.f16x2.e4m3x2 b, y;"
_SHIFT = """prmt.b32 a, $1, 0, 0x9180; prmt.b32 b, $1, 0, 0xb3a2; mov.b32 gain, 0x5c005c00;
    shl.b32 a, a, 7; shl.b32 b, b, 7; and.b32 a, a, 0xbf80bf80; and.b32 b, b, 0xbf80bf80;
    mul.f16x2 a, a, gain; mul.f16x2 b, b, gain;"""
_CONVERTED_PRODUCTS, _SHIFTED_PRODUCTS = (
    tl.constexpr(
        f"""{{ .reg .b32 a, b, gain; .reg .b16 x, y; {widen}
        mul.f16x2 a, a, $2; fma.rn.f16x2 a, b, $3, a;
        mov.b32 {{x, y}}, a; add.f16 x, x, y; cvt.f32.f16 $0, x; }}"""
    )
    for widen in (_CONVERT, _SHIFT)
)


@triton.jit
def _multiply_word(words: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Four weights times two pairs of fp16, summed."""
    if INTERPRETED:
        sums = tl.zeros(words.shape, tl.float32)
        for i in tl.static_range(4):
            half = ((first if i < 2 else second) >> i % 2 * 16).to(tl.int16)
            weight = from_fp8((words >> 8 * i).to(tl.uint8))
            sums += weight.to(tl.float32) * half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        sums = tl.inline_asm_elementwise(
            _CONVERTED_PRODUCTS if cuda_capability_geq(8, 9) else _SHIFTED_PRODUCTS,
            "=f,r,r,r",
            [words, first, second],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    return sums


@triton.jit
def _dot(
    words: tl.tensor, first: tl.tensor, second: tl.tensor, zero: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    none = tl.zeros_like(words)
    return tl.sum(_multiply_word(words, first + none, second + none), 2)


@triton.jit
def _places(columns: tl.tensor, W: tl.constexpr) -> Any:
    return columns // 2, columns % 2


@triton.jit
def _tile(octets: tl.tensor, scales: tl.tensor, zero: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return from_fp8(octets).to(tl.float32) * scales


@triton.jit
def _tensor_core_dot(octets: tl.tensor, values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        sums = tl.dot(from_fp8(octets), from_fp8(values))
    else:
        sums = tl.dot(
            octets.to(tl.float8e4nv, bitcast=True), values.to(tl.float8e4nv, bitcast=True)
        )
    return sums


@triton.jit
def _decode(octets: tl.tensor, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return from_fp8(octets)


CODEC = Codec(
    dot=_dot,
    places=_places,
    input_bytes=2,
    tile=_tile,
    tensor_core_dot=_tensor_core_dot,
    decode=_decode,
)
