"""fp4 passes through the window too, though its scales lie far from its codes."""

import pytest
import torch

from tests.store.support import NAME, pull
from tests.store.test_streaming import (
    MODEL,
    PIECE,
    WINDOW,
    came_once,
    is_as_from_the_folder,
    peak_of,
    publish,
    scaled_down,  # noqa: F401
)
from tests.support.hub import source_bytes
from tests.support.sources import entries_of

WIDE = {**MODEL, "intermediate_size": 128}


def octets(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def modelopt():
    tensors = {}
    for entry in (entry for entry in entries_of(WIDE) if entry.role == "expert"):
        rows, columns = entry.shape
        tensors |= {
            f"{entry.name}.weight": octets(rows, columns // 2),
            f"{entry.name}.weight_scale": torch.rand(rows, columns // 16).to(torch.float8_e4m3fn),
            f"{entry.name}.weight_scale_2": torch.rand(()),
            f"{entry.name}.input_scale": torch.rand(()),
        }
    return tensors


def gpt_oss():
    tensors = {}
    for layer in range(2):
        for stack, grid in ("gate_up_proj", (16, 256, 2)), ("down_proj", (16, 64, 4)):
            name = f"model.layers.{layer}.mlp.experts.{stack}"
            tensors[f"{name}_blocks"] = octets(*grid, 16)
            tensors[f"{name}_scales"] = octets(*grid, below=127)
    return tensors


@pytest.mark.parametrize(("tensors", "scheme"), [(modelopt, "nvfp4"), (gpt_oss, "mxfp4")])
def test_the_disk_holds_no_more_than_the_window(tensors, scheme, hub, home):
    size = publish(hub, tensors(), WIDE)
    peak, hub.most_bytes = peak_of(hub, lambda: source_bytes(home)), 8 * PIECE
    assert pull(NAME).json()["scheme"] == scheme
    assert WINDOW / 4 < max(peak) <= WINDOW < size / 3
    assert came_once(hub) and is_as_from_the_folder(hub, home)
