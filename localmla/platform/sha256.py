"""A SHA-256 that a later process can go on with, after the bytes so far have been deleted.

hashlib cannot give out its state, so this calls the OpenSSL functions that it is built on.
"""

import ctypes
import ctypes.util
import functools
import hashlib
import struct

_BLOCK_BYTES = 64


class _Context(ctypes.Structure):
    """SHA256_CTX of openssl/sha.h."""

    _fields_ = (
        ("words", ctypes.c_uint32 * 8),
        ("bits_low", ctypes.c_uint32),
        ("bits_high", ctypes.c_uint32),
        ("block", ctypes.c_ubyte * _BLOCK_BYTES),
        ("block_bytes", ctypes.c_uint),
        ("digest_bytes", ctypes.c_uint),
    )


@functools.cache
def _libcrypto() -> ctypes.CDLL | None:
    name = ctypes.util.find_library("crypto")
    library = ctypes.CDLL(name) if name else None
    return library if hasattr(library, "SHA256_Update") else None


class Sha256:
    """On a system without libcrypto, `saved` is empty, and a later process starts from byte 0."""

    def __init__(self, saved: str = "") -> None:
        self.nbytes = 0
        self._library, self._context, self._plain = _libcrypto(), _Context(), hashlib.sha256()
        if self._library:
            self._library.SHA256_Init(ctypes.byref(self._context))
            if saved:
                self._restore(bytes.fromhex(saved))

    def _restore(self, saved: bytes) -> None:
        self.nbytes, *words = struct.unpack_from(">Q8I", saved)
        context = self._context
        context.words[:] = words
        context.bits_high, context.bits_low = divmod(8 * self.nbytes, 2**32)
        context.block[:] = saved[-_BLOCK_BYTES:]
        context.block_bytes = self.nbytes % _BLOCK_BYTES

    @property
    def saved(self) -> str:
        if not self._library:
            return ""
        head = struct.pack(">Q8I", self.nbytes, *self._context.words)
        return (head + bytes(self._context.block)).hex()

    def update(self, data: bytes) -> None:
        self.nbytes += len(data)
        if self._library:
            size = ctypes.c_size_t(len(data))
            self._library.SHA256_Update(ctypes.byref(self._context), data, size)
        else:
            self._plain.update(data)

    def hexdigest(self) -> str:
        if not self._library:
            return self._plain.hexdigest()
        digest, copy = ctypes.create_string_buffer(32), _Context.from_buffer_copy(self._context)
        self._library.SHA256_Final(digest, ctypes.byref(copy))
        return digest.raw.hex()
