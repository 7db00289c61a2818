"""Norms and activations."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.architecture import (
    GATE_CAP,
    PLAIN_LIMIT,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    UP_CAP,
    Activation,
)
from localmla.engine.kernels.weights import (
    Norm,
)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return standardized(x, norm.eps) * norm.weight if norm else x


def standardized(x: Tensor, eps: float) -> Tensor:
    """An RMS norm with no weights."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """The input of an MLP's down matrix. In one with no gate, `gate` is not looked at."""
    match activation:
        case "clamped_swiglu":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return (up + 1) * gate * (SWIGLU_ALPHA * gate).sigmoid()
        case "softcapped_swiglu":
            capped_up = UP_CAP * (up / UP_CAP).tanh()
            return GATE_CAP * (gate / GATE_CAP).tanh() * gate.sigmoid() * capped_up
        case "limited_swiglu":
            gate, up = gate.clamp(max=PLAIN_LIMIT), up.clamp(-PLAIN_LIMIT, PLAIN_LIMIT)
            return functional.silu(gate) * up
        case "relu_squared":
            return up.relu().square()
    return _ACTIVATIONS[activation](gate) * up
