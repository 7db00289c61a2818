"""The header of one GGUF file, checked against the file's size. The file may be far away.

The `gguf` package's reader maps the whole file, takes seconds over a vocabulary, follows a damaged
length without end, and fails on types that are newer than its release.
"""

import math
import struct
from typing import Any, NamedTuple

from localmla.checkpoint.gguf.metadata import (
    FLOAT32,
    LENGTH,
    LETTERS,
    LIST,
    STRING,
    Metadata,
    StoredList,
    decoded,
)
from localmla.checkpoint.gguf.types import BLOCK_SIZES, ELEMENTS_BY_NUMBER, type_name
from localmla.checkpoint.shards import DamagedError, Fill, Span
from localmla.errors import ModelError
from localmla.sizes import MIB, round_up

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * MIB  # a vocabulary of 262,144 tokens takes 15 MB with its merges
MAX_RECORDS = 2**16  # of tensors, and of keys; Kimi K2 has 1,096 tensors
MAX_STRINGS = 2**22  # in all lists together

_VERSIONS = (2, 3)
_MAX_AXES = 4
_MAX_NAME_BYTES = 1024
_MAX_WEIGHTS = 2**48
_SHORT_LIST = 512  # a value for each layer, or the tags
_SHORT_LIST_BYTES = 2**14
_FIRST_READ_BYTES = 2**16
_LONGEST_READ_BYTES = 4 * MIB


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in torch's order: the last axis runs along a row
    type: int
    span: Span  # empty if localmla does not know the type

    @property
    def element(self) -> str | None:
        return ELEMENTS_BY_NUMBER.get(self.type)

    @property
    def type_name(self) -> str:
        return type_name(self.type)


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(fill: Fill, size: int, title: str, file: str) -> Header:
    """Of a file of `size` bytes. Errors call it `title`, and spans `file`."""
    cursor = _Cursor(fill, size, title)
    _check_start(cursor)
    tensors, keys = cursor.number("Q"), cursor.number("Q")
    if max(tensors, keys) > MAX_RECORDS:
        raise cursor.damaged(f"it claims over {MAX_RECORDS:,} tensors or keys")
    metadata = _read_metadata(cursor, keys)
    alignment = metadata.whole("general.alignment", 32)
    if alignment & (alignment - 1):
        metadata.refuse("general.alignment", "a power of two")
    records = [_read_record(cursor) for _ in range(tensors)]
    return Header(metadata, _place(cursor, records, alignment, file))


def read_leading_metadata(fill: Fill, size: int, title: str) -> Metadata:
    """The keys before the tokenizer's, which tell the architecture for a small part of the work."""
    cursor = _Cursor(fill, size, title)
    _check_start(cursor)
    _, keys = cursor.number("Q"), cursor.number("Q")
    return _read_metadata(cursor, min(keys, MAX_RECORDS), until_tokenizer=True)


class _Record(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int  # from the start of the tensors' data
    nbytes: int


class _Cursor:
    """Reads ahead in growing pieces, since nothing says how long a header is."""

    def __init__(self, fill: Fill, size: int, title: str) -> None:
        self.size, self.title = size, title
        self.at = 0
        self._fill = fill
        self._octets = bytearray()
        self._strings_left = MAX_STRINGS

    def damaged(self, why: str) -> DamagedError:
        return DamagedError(f"{self.title} is damaged: {why}. Download it again.")

    def truncated(self, how: str) -> DamagedError:
        return DamagedError(f"{self.title} is truncated: {how}. Download it again.")

    def take(self, nbytes: int) -> bytes:
        start, self.at = self.at, self.at + nbytes
        self._reach(self.at)
        return bytes(self._octets[start : self.at])

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def name(self) -> str:
        if (nbytes := self.number("Q")) > _MAX_NAME_BYTES:
            raise self.damaged(f"a name in it has {nbytes:,} bytes")
        return decoded(self.take(nbytes))

    def strings(self, count: int) -> bytes:
        """So many strings as they are stored, each after its length."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise self.damaged(f"it claims over {MAX_STRINGS:,} strings")
        end, octets, length_at = self.at, self._octets, LENGTH.unpack_from
        for _ in range(count):
            if end + 8 > len(octets):
                self._reach(end + 8)
            end += 8 + length_at(octets, end)[0]
        return self.take(end - self.at)

    def _reach(self, end: int) -> None:
        if end <= (held := len(self._octets)):
            return
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims over {MAX_HEADER_BYTES // MIB} MiB")
        if end > self.size:
            raise self.truncated(f"it ends inside its header, after {self.size:,} bytes")
        ahead = min(max(held, _FIRST_READ_BYTES), _LONGEST_READ_BYTES)
        piece = bytearray(min(max(end, held + ahead), self.size) - held)
        self._fill(held, memoryview(piece))
        self._octets += piece


def _check_start(cursor: _Cursor) -> None:
    if not MAGIC.startswith(cursor.take(min(len(MAGIC), cursor.size))):
        raise DamagedError(
            f"{cursor.title} is no GGUF file: it does not start with the letters GGUF. "
            "Download it again."
        )
    if (version := cursor.number("I")) not in _VERSIONS:
        is_swapped = int.from_bytes(version.to_bytes(4, "little")) in _VERSIONS
        kind = "for big-endian machines" if is_swapped else f"in version {version} of GGUF"
        raise ModelError(
            f"{cursor.title} is {kind}, and localmla reads little-endian files of versions 2 "
            "and 3. Use another file of this model."
        )


def _read_metadata(cursor: _Cursor, count: int, until_tokenizer: bool = False) -> Metadata:
    values: dict[str, Any] = {}
    lists: dict[str, StoredList] = {}
    for _ in range(count):
        key, kind = cursor.name(), cursor.number("I")
        if until_tokenizer and key.startswith("tokenizer.") and "general.architecture" in values:
            break
        if key in values or key in lists:
            raise cursor.damaged(f"it has the key {key!r:.80} twice")
        if kind == STRING:
            values[key] = decoded(cursor.take(cursor.number("Q")))
        elif kind == FLOAT32:
            values[key] = _as_written(cursor.number("f"))
        elif kind != LIST:
            values[key] = cursor.number(_letter(cursor, key, kind))
        else:
            lists[key] = stored = _read_list(cursor, key)
            if stored.length <= _SHORT_LIST and len(stored.octets) <= _SHORT_LIST_BYTES:
                items = stored.items()
                values[key] = list(map(decoded, items)) if stored.kind == STRING else items
    return Metadata(values, lists, cursor.title)


def _as_written(number: float) -> float:
    """The shortest decimal with this float32, so that a config's 1e-5 comes back as itself."""
    if not abs(number) < 1e38:
        return number
    decimals = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next(each for each in decimals if struct.pack("f", each) == struct.pack("f", number))


def _read_list(cursor: _Cursor, key: str) -> StoredList:
    kind, length = cursor.number("I"), cursor.number("Q")
    if kind == STRING:
        return StoredList(kind, length, cursor.strings(length))
    item_bytes = struct.calcsize(f"<{_letter(cursor, key, kind)}")
    return StoredList(kind, length, cursor.take(length * item_bytes))


def _letter(cursor: _Cursor, key: str, kind: int) -> str:
    if kind not in LETTERS:
        raise cursor.damaged(f"the key {key!r:.80} holds values of the unknown kind {kind}")
    return LETTERS[kind]


def _read_record(cursor: _Cursor) -> _Record:
    name, axes = cursor.name(), cursor.number("I")
    if axes > _MAX_AXES:
        raise cursor.damaged(f"the tensor {name!r:.80} has {axes} axes")
    shape = tuple(reversed([cursor.number("Q") for _ in range(axes)])) or (1,)
    type, offset = cursor.number("I"), cursor.number("Q")
    if math.prod(filter(None, shape)) > _MAX_WEIGHTS:
        raise cursor.damaged(f"the tensor {name!r:.80} has the shape {list(shape)}")
    element = ELEMENTS_BY_NUMBER.get(type)
    weights, block_bytes = BLOCK_SIZES[element] if element else (1, 0)
    if shape[-1] % weights:
        raise cursor.damaged(
            f"the tensor {name!r:.80} has rows of {shape[-1]} weights, which do not fill "
            f"{type_name(type)}'s blocks of {weights}"
        )
    return _Record(name, shape, type, offset, math.prod(shape) // weights * block_bytes)


def _place(
    cursor: _Cursor, records: list[_Record], alignment: int, file: str
) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    first, end, before = round_up(cursor.at, alignment), 0, ""
    for name, shape, type, offset, nbytes in sorted(records, key=lambda r: (r.offset, r.nbytes)):
        if name in tensors:
            raise cursor.damaged(f"it has the tensor {name!r:.80} twice")
        if offset % alignment:
            raise cursor.damaged(f"the tensor {name!r:.80} is not aligned to {alignment} bytes")
        if first + offset < end:
            raise cursor.damaged(f"the tensors {before!r:.80} and {name!r:.80} overlap")
        end, before = first + offset + nbytes, name
        tensors[name] = TensorInfo(shape, type, Span(file, first + offset, end))
    if end > cursor.size:
        raise cursor.truncated(f"it has {cursor.size:,} bytes in place of {end:,}")
    return tensors
