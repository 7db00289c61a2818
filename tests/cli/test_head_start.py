"""The head start that the GPU gets."""

import subprocess
import sys

from tests.support.cli import environment

# The driver is a stand-in that prints its calls. torch is one too, which waits for the context.
WITH_A_DRIVER = """
import ctypes, importlib.abc, importlib.util, sys, threading, types
from localmla.platform import head_start as module

made = threading.Event()

class Driver:
    def __getattr__(self, name):
        def call(*_):
            print(name)
            if name == "cuDevicePrimaryCtxRetain":
                made.set()
            return 0
        return call

class Torch(importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self) if name == "torch" else None

    def exec_module(self, _):
        assert made.wait(30)

sys.meta_path.insert(0, Torch())
ctypes.CDLL = lambda _: Driver()
module.GpuFacts.gather = lambda: types.SimpleNamespace(problem="torch is built for the CPU")
with module.head_start("auto"):
    print("load")
"""


def test_the_cuda_context_is_made_while_torch_is_imported_and_then_let_go():
    calls = subprocess.check_output([sys.executable, "-c", WITH_A_DRIVER], env=environment())
    assert calls.decode().split() == [
        "cuInit",
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "load",
        "cuDevicePrimaryCtxRelease_v2",
    ]
