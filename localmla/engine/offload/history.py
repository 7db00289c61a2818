"""Keeps the experts' counts from one start to the next. Losing them costs only a cold cache."""

import contextlib
import hashlib
import io
import tokenize
from pathlib import Path

import numpy as np
import torch

from localmla.engine.model.decoder import Decoder
from localmla.files import home, replace_file


def history_file(decoder: Decoder) -> Path:
    """A model is known by its first router, wherever its folder lies."""
    router = next(layer.router for layer in decoder.layers if layer.router)
    digest = hashlib.sha256(router.matrix.codes.cpu().view(torch.uint8).numpy().data).hexdigest()
    return home() / "cache" / "experts-1" / f"{digest[:32]}.npy"


def load_counts(path: Path, counts: np.ndarray) -> None:
    with contextlib.suppress(OSError, ValueError, EOFError, SyntaxError, tokenize.TokenError):
        saved = np.load(path).astype(float)
        if saved.shape == counts.shape and np.isfinite(saved).all():
            counts[:] = saved


def save_counts(path: Path, counts: np.ndarray) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(saved := io.BytesIO(), counts)
        replace_file(path, saved.getvalue())
