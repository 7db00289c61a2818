"""The reference kernels: plain torch, in float32, written to be checked by eye."""

from localmla.engine.kernels.reference.backend import ReferenceKernels
from localmla.engine.kernels.reference.pointwise import gated, normalize
from localmla.engine.kernels.reference.sampling import sampling_weights

__all__ = ["ReferenceKernels", "gated", "normalize", "sampling_weights"]
