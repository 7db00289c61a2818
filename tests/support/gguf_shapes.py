"""A GGUF file of random weights in the shape of a config, for both localmla and llama.cpp.

It covers the shapes of `benchmarks/random_gguf.py`. It has no vocabulary and no MTP layer.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.inventory import HASH_TABLE
from localmla.formats.blocks import BLOCKS
from localmla.formats.codecs.ggml import random_blocks
from localmla.platform.cpu import usable_cores
from localmla.quant.export.gguf.header import Declared, start_file
from localmla.quant.export.gguf.keys import architecture_keys, rope_factors
from localmla.quant.export.gguf.target import Target
from tests.support.sources import inventory_of

# A token's own embedding outweighs what the layers add, so its picks cannot be foreseen.
_EMBEDDING_SIZE = 8.0
_DISTINCT_BLOCKS = 2**16 + 1  # valid blocks are slow to draw. Being odd, rows seldom repeat
# As in llama-quantize, where 256 does not divide a row. Otherwise Q8_0.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "iq3_xxs": "iq4_nl"}
_PIECE_BYTES = 2**26


def declare_gguf(config, path, bulk="q4_k", others="q8_0"):
    """A sparse file of zeros. `bulk` is the type of the routed experts, or else of the MLPs."""
    target = Target.of(inventory_of(config).architecture)
    bulk_role, factors = "expert" if target.architecture.mixture else "mlp", rope_factors(target)
    tensors = {name: Declared((len(values),), "float32") for name, values in factors.items()}
    for (entry, *_), name, shape in target.tensors():
        wanted = bulk if entry.role == bulk_role else others
        element = "int32" if HASH_TABLE in name else _element(entry.role, shape, wanted)
        tensors[name] = Declared(shape, element)
    keys = {**architecture_keys(target), "tokenizer.ggml.model": "none"}
    start_file(path, target.name, keys, tensors)
    return target, tensors


def write_random_gguf(config, path, bulk="q4_k", others="q8_0"):
    target, tensors = declare_gguf(config, path, bulk, others)
    factors, random = rope_factors(target), np.random.default_rng(0)
    file = np.memmap(path, mode="r+")  # threads can fill a map together, where `write` takes turns
    with ThreadPoolExecutor(usable_cores()) as pool:
        for name, tensor in open_gguf(path).header.tensors.items():
            if name in factors:
                values = np.float32(factors[name])
            else:
                values = _values(target.architecture, name, *tensors[name], random)
            octets = values.reshape(-1).view(np.uint8)
            place = file[tensor.span.start : tensor.span.stop]
            assert len(place) == len(octets), name
            for start in range(0, len(octets), _PIECE_BYTES):
                pool.submit(np.copyto, *(each[start:][:_PIECE_BYTES] for each in (place, octets)))
    return path


def _element(role, shape, wanted):
    if role in ("vector", "router") or shape[-1] % 32:
        return "float32"
    return _FALLBACKS.get(wanted, "q8_0") if shape[-1] % BLOCKS[wanted].weights else wanted


def _values(architecture, name, shape, element, random):
    size = shape[-1] ** -0.5
    if name == "token_embd.weight":
        size = _EMBEDDING_SIZE / architecture.embedding_scale
    if element in BLOCKS:
        count, first = (
            math.prod(shape) // BLOCKS[element].weights,
            random.integers(_DISTINCT_BLOCKS),
        )
        return _repeated_blocks(element, size, count // _DISTINCT_BLOCKS + 2)[first:][:count]
    if element == "int32":
        firsts = random.integers(2**20, size=(shape[0], 1))
        return np.int32((firsts + np.arange(shape[1])) % architecture.mixture.experts)
    noise = random.standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(noise - 2)
    if name.endswith(".bias") or "sinks" in name:
        return noise / 10
    is_gain = len(shape) == 1 or any(word in name for word in ("norm", "clip", "ssm_d"))
    return 1 + noise / 10 if is_gain else noise * np.float32(size)


@functools.lru_cache(maxsize=16)
def _repeated_blocks(element, size, times):
    """Every layer's tensor of one shape is a window on these, so writing it takes no copy."""
    return np.tile(_blocks(element, size), (times, 1))


@functools.lru_cache(maxsize=16)
def _blocks(element, size):
    blocks = random_blocks(element, _DISTINCT_BLOCKS, size, np.random.default_rng(0))
    return blocks.numpy().reshape(_DISTINCT_BLOCKS, -1)
