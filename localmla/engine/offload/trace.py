"""A record of real routing: JSON, with each token's experts in each MoE layer."""

import json
from pathlib import Path

import numpy as np

from localmla.checkpoint.architecture import Architecture
from localmla.errors import InputError
from localmla.sizes import MIB

MAX_TRACE_BYTES = 256 * MIB


def read_trace(path: Path, architecture: Architecture) -> np.ndarray:
    """int32 `[tokens, visits to MoE layers, top_k]`."""
    mixture, layers = architecture.mixture, len(architecture.moe_visits)
    if not mixture or not layers:
        raise InputError("This model has no experts. Leave out --routing.")
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise InputError(f"{path} is over {MAX_TRACE_BYTES // MIB} MiB. Use fewer tokens.")
    try:
        trace = np.array(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no JSON array of one shape: {error}. Mend it.") from None
    fits = trace.dtype.kind == "i" and trace.shape[1:] == (layers, mixture.top_k)
    if not (
        fits
        and trace.min() >= 0
        and trace.max() < mixture.experts
        and np.diff(np.sort(trace)).all()
    ):
        raise InputError(
            f"{path} does not fit this model. Each token needs {layers} lists of {mixture.top_k} "
            f"different experts, from 0 to {mixture.experts - 1}."
        )
    return trace.astype(np.int32)
