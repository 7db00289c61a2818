"""As much of llama.cpp's library as it takes to time its cache of experts, as of f5e6915c2.

`llama-bench` has no flags for that cache.
"""

import contextlib
import ctypes
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path

from benchmarks.llama_bench import WAIT_POLICY
from localmla.sizes import MIB

_PINNED, _LAZY, _F16, _ERROR = 0, 2, 1, 4  # in its lists of load modes, types and log levels
_EXPERTS = rb"\.ffn_(up|down|gate|gate_up)_exps"
_BUFFER = re.compile(r"CUDA0 +(.+?) buffer size = +([\d.]+) MiB")
_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)


def _structure(*runs: tuple[type, str]) -> type:
    """With room at its end for the fields that are not used here."""
    fields = [(name, kind) for kind, names in runs for name in names.split()]
    return type("Fields", (ctypes.Structure,), {"_fields_": [*fields, ("rest", c_void_p * 32)]})


_ModelParams = _structure(
    (c_void_p, "devices tensor_buft_overrides"),
    (c_int32, "n_gpu_layers split_mode load_mode lazy_mode"),
)
_ContextParams = _structure(
    (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
    (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type"),
    (c_int32, "flash_attn_type"),
    (c_int32 * 7, "rope"),
    (c_void_p, "cb_eval cb_eval_user_data"),
    (c_int32, "type_k type_v"),
    (c_size_t, "moe_cache_size"),
    (c_float, "moe_cache_cpu_share"),
    (c_void_p, "abort_callback abort_callback_data"),
    (c_bool, "embeddings offload_kqv no_perf op_offload swa_full"),
)
_Batch = _structure((c_int32, "n_tokens"))


class Model:
    """All its experts are in pinned RAM, and picks are drawn evenly in place of the routers'."""

    def __init__(self, folder: Path, file: Path) -> None:
        os.environ.pop(WAIT_POLICY, None)
        os.environ["LLAMA_MOE_RANDOM_ROUTING"] = "1"
        self.library, self.log = ctypes.CDLL(str(min(folder.glob("libllama.so*")))), list[str]()
        self._logger = _Logger(self._note)
        self._call("llama_log_set", None, self._logger, None)
        self._call("ggml_backend_load_all_from_path", None, os.fsencode(folder))
        self._call("llama_backend_init", None)
        defaults = self._call("llama_context_default_params", _ContextParams)
        if (defaults.type_k, defaults.type_v, defaults.offload_kqv) != (_F16, _F16, True):
            raise SystemExit(f"The llama.cpp in {folder} lays out its parameters otherwise.")
        in_ram, pattern = self._call("ggml_backend_cpu_buffer_type", c_void_p), c_char_p(_EXPERTS)
        overrides = (c_void_p * 4)(ctypes.cast(pattern, c_void_p), in_ram)
        params = self._call("llama_model_default_params", _ModelParams)
        params.tensor_buft_overrides = ctypes.addressof(overrides)
        params.load_mode, params.lazy_mode = _PINNED, _LAZY
        self.model = self._make("llama_model_load_from_file", os.fsencode(file), params)
        self.vram_bytes = sum(self.buffers().values())
        vocabulary = self._make("llama_model_get_vocab", self.model)
        self.vocabulary = self._call("llama_vocab_n_tokens", c_int32, vocabulary)

    def _note(self, level: int, text: bytes, _: object) -> None:
        self.log.append(text.decode(errors="replace"))
        if level == _ERROR:
            sys.stderr.write(self.log[-1])

    def _call(self, name: str, result: type | None, *arguments: object):
        function = self.library[name]
        function.restype = result
        return function(*arguments)

    def _make(self, name: str, *arguments: object) -> c_void_p:
        if not (address := self._call(name, c_void_p, *arguments)):
            raise SystemExit(f"{name} failed.")
        return c_void_p(address)

    def buffers(self) -> dict[str, int]:
        """The bytes of VRAM that loading took, or else the last context, by llama.cpp's names."""
        sizes = dict[str, int]()
        for name, mib in _BUFFER.findall("".join(self.log)):
            earlier = 0 if name == "compute" else sizes.get(name, 0)  # which is reserved anew
            sizes[name] = earlier + round(float(mib) * MIB)
        return sizes

    @contextlib.contextmanager
    def context(
        self, tokens: int, batch: int, threads: int, cache_bytes: int = 0, cpu_share: float = 0.0
    ) -> Iterator[Callable[[int, int, float], float]]:
        """Gives a function that runs steps of so many random tokens, and returns their speed.

        It stops early past a time limit: threads that outnumber the free cores are very slow.
        Only a prompt starts anew. Picks follow from the position, so the cache could learn a reply.
        """
        params = self._call("llama_context_default_params", _ContextParams)
        params.n_ctx = params.n_batch = tokens
        params.n_ubatch, params.n_outputs_max, params.swa_full = batch, 1, False
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = 1
        params.moe_cache_size, params.moe_cache_cpu_share = cache_bytes, cpu_share
        self.log.clear()
        context = self._make("llama_init_from_model", self.model, params)

        def speed(steps: int, count: int, limit_s: float) -> float:
            if count > 1:
                memory = self._make("llama_get_memory", context)
                self._call("llama_memory_clear", None, memory, c_bool(False))
            done, start_s = 0, time.perf_counter()
            while done < steps and time.perf_counter() < start_s + limit_s:
                ids = (c_int32 * count)(*random.choices(range(self.vocabulary), k=count))
                step = self._call("llama_batch_get_one", _Batch, ids, count)
                if status := self._call("llama_decode", c_int32, context, step):
                    raise SystemExit(f"llama_decode returned {status}.")
                self._call("llama_synchronize", None, context)
                done += 1
            return done * count / (time.perf_counter() - start_s)

        try:
            yield speed
        finally:
            self._call("llama_free", None, context)
