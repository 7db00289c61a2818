"""The Triton codec of each quantized element. `base.py` says what one supplies."""

from localmla.engine.kernels.gpu.codecs import fp8, integer, nf4
from localmla.engine.kernels.gpu.codecs.base import Codec
from localmla.engine.kernels.gpu.codecs.ggml import BLOCK_CODECS
from localmla.engine.kernels.gpu.codecs.ggml.base import BlockCodec
from localmla.engine.kernels.gpu.codecs.trellis import TrellisCodec

AnyCodec = Codec | BlockCodec | TrellisCodec
CODECS: dict[str, AnyCodec] = {
    "int4": integer.INT4,
    "int8": integer.INT8,
    "fp8": fp8.CODEC,
    "nf4": nf4.CODEC,
    "int3": TrellisCodec("int3"),
    "int2": TrellisCodec("int2"),
    **BLOCK_CODECS,
}
