"""llama.cpp's own tokenizer, through the library that its checkout has built."""

import contextlib
import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from pathlib import Path

import pytest

CHECKOUT = Path(os.environ.get("LOCALMLA_TEST_LLAMA_CPP", "/nonexistent"))
_LIBRARY = CHECKOUT / "build/bin/libllama.so"
with_llama_cpp = pytest.mark.skipif(
    not _LIBRARY.is_file(), reason="LOCALMLA_TEST_LLAMA_CPP names no built checkout of llama.cpp"
)
_QUIET = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)(lambda *_: None)


class _ModelParams(ctypes.Structure):
    _fields_ = (
        ("devices_and_overrides", c_void_p * 2),
        ("placement", c_int32 * 5),
        ("callbacks", c_void_p * 4),
        ("vocab_only", c_bool),
        ("other_flags", c_bool * 7),
    )


@functools.cache
def _library():
    library = ctypes.CDLL(str(_LIBRARY))
    library.llama_log_set(_QUIET, None)
    library.llama_model_default_params.restype = _ModelParams
    library.llama_model_load_from_file.restype = c_void_p
    library.llama_model_get_vocab.restype = c_void_p
    for name in ("llama_vocab_is_eog", "llama_vocab_get_add_bos"):
        getattr(library, name).restype = c_bool
    return library


@contextlib.contextmanager
def llama_vocabulary(path):
    library = _library()
    params = library.llama_model_default_params()
    params.vocab_only = True
    model = c_void_p(library.llama_model_load_from_file(bytes(path), params))
    assert model, f"llama.cpp refuses {path}"
    yield _Vocabulary(library, c_void_p(library.llama_model_get_vocab(model)))
    library.llama_model_free(model)


class _Vocabulary:
    def __init__(self, library, handle):
        self._library, self._handle = library, handle
        self.size = library.llama_vocab_n_tokens(handle)
        self.adds_bos = library.llama_vocab_get_add_bos(handle)

    def encode(self, text):
        """Special tokens are parsed, and none is added."""
        octets = text.encode()
        out = (c_int32 * (3 * len(octets) + 8))()
        count = self._library.llama_tokenize(
            self._handle, octets, len(octets), out, len(out), False, True
        )
        return out[:count]

    def piece(self, token):
        out = ctypes.create_string_buffer(2048)
        return out[: self._library.llama_token_to_piece(self._handle, token, out, 2048, 0, True)]

    def ends(self):
        return {n for n in range(self.size) if self._library.llama_vocab_is_eog(self._handle, n)}
