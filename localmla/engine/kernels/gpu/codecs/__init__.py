"""The Triton codec of each quantized element. `base.py` says what one supplies."""

from localmla.engine.kernels.gpu.codecs import fp8, integer, nf4
from localmla.engine.kernels.gpu.codecs.base import Codec
from localmla.engine.kernels.gpu.codecs.ggml import BLOCK_CODECS
from localmla.engine.kernels.gpu.codecs.ggml.base import BlockCodec

CODECS: dict[str, Codec | BlockCodec] = {
    "int4": integer.INT4,
    "int8": integer.INT8,
    "fp8": fp8.CODEC,
    "nf4": nf4.CODEC,
    **BLOCK_CODECS,
}
