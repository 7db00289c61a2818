"""The Triton codecs of ggml's block types. `base.py` says what one supplies."""

from localmla.engine.kernels.gpu.codecs.ggml import grids, k_quants, simple, tables

BLOCK_CODECS = {
    codec.element: codec for module in (simple, k_quants, tables, grids) for codec in module.CODECS
}
