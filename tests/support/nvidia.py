"""Stands in for NVIDIA's two libraries, on a computer with a slow card and a fast one."""

import importlib
import os
import sys
from types import SimpleNamespace

import pynvml

from localmla.sizes import GIB

CARDS = {"0000:01:00.0": 4 * GIB, "0000:02:00.0": 24 * GIB}  # in NVML's order


def _cuda_order():
    cards = sorted(CARDS, key=CARDS.get, reverse=True)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    return [cards[int(number)] for number in visible.split(",") if number]


def fit_two_cards(monkeypatch):
    importlib.import_module("localmla.platform.cuda")  # which needs the real bindings
    driver = SimpleNamespace(
        cuInit=lambda _: (0 if _cuda_order() else 100,),
        cuDeviceGet=lambda number: (0, _cuda_order()[number]),
        cuDeviceGetPCIBusId=lambda size, card: (0, (card.encode() + b"\0").ljust(size)),
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": CARDS.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda size: SimpleNamespace(free=size - 10**8, total=size),
        "nvmlDeviceGetCurrPcieLinkGeneration": lambda _: 3,
        "nvmlDeviceGetCurrPcieLinkWidth": lambda _: 4,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
