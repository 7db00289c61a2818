"""A pytest plugin for scripts/sanitize.py. It loads that build, and lets it see each overrun."""

import importlib.util
import os
import sys

_NAME = "localmla.engine.kernels.cpu._native"


def _load_extension():
    spec = importlib.util.spec_from_file_location(_NAME, os.environ["LOCALMLA_TEST_EXTENSION"])
    sys.modules[_NAME] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _allocate_apart():
    """The sanitizer knows the bounds of what malloc gives, and not those of a mapping's pieces."""
    from localmla.platform import allocation as memory

    memory._is_mapped = lambda nbytes, device: False
    memory.Arena.take = lambda arena, nbytes: memory.allocate(nbytes, arena.device)


_load_extension()
_allocate_apart()
