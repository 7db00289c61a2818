"""The torch codec of each quantized element. Plain floats need none, and `ggml.py` has ggml's.

A codec's decoding is the reference for its C++ and Triton counterparts, which lie in
`engine/kernels/cpu/native/leaves/codecs/` and `engine/kernels/gpu/codecs/`.
"""

from localmla.formats.codecs.base import Codec
from localmla.formats.codecs.fp8 import Fp8
from localmla.formats.codecs.integer import Int4, Int8
from localmla.formats.codecs.nf4 import Nf4
from localmla.formats.codecs.trellis import Trellis
from localmla.formats.format import Format, unsupported

CODECS: dict[str, Codec] = {
    "int4": Int4(),
    "int8": Int8(),
    "fp8": Fp8(),
    "nf4": Nf4(),
    "int3": Trellis("int3", usual_rms=11.0, noise=2.5),
    "int2": Trellis("int2", usual_rms=3.3, noise=1.0, gain=1.05),
}


def codec_of(format: Format) -> Codec:
    if format.element not in CODECS:
        raise unsupported(format.element, "the torch kernels")
    return CODECS[format.element]
