"""The GGUF models among a repository's files, and the tag of each, as in `org/name:Q4_K_M`."""

import collections
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from localmla.checkpoint.gguf.file import part_names
from localmla.checkpoint.gguf.header import Header

LATEST = "latest"  # the tag that Ollama adds where none is given
SUFFIX = ".gguf"

_TYPE = r"(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}){0,4}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
_TYPE_IN_NAME = re.compile(rf"(?<![A-Z0-9]){_TYPE}(?![A-Z0-9])", re.IGNORECASE)
_TAG = re.compile(rf"{_TYPE}|(UD-)?[IT]?Q\d\w*|{LATEST}|.+\{SUFFIX}", re.IGNORECASE)
_PART_NUMBER = re.compile(r"-\d{5}-of-\d{5}$")
# Image projectors and draft models, as llama.cpp names them.
_ACCESSORY = re.compile(r"mmproj|^(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_LONGEST_STEM = 48  # so that a tag can be a folder's name


class Tagged(NamedTuple):
    """One model, whole or split."""

    tag: str  # its type, or else its file's name, if that is what tells it from the others
    parts: tuple[str, ...]  # paths in the repository, whether or not they are all there

    @property
    def file(self) -> str:
        return self.parts[0]

    @property
    def loose_tags(self) -> list[str]:
        """Others that may mean it. llama.cpp takes `Q4_K_XL` for `UD-Q4_K_XL`."""
        type = type_in(self.file).lower()
        return [tag for tag in (type, type.removeprefix("ud-"), _file_tag(self.file)) if tag]

    @property
    def bits(self) -> int:
        """As its type's name claims, or 0."""
        number = re.search(r"\d+", type_in(self.file))
        return int(number[0]) if number else 0


def is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text))


def type_in(path: str) -> str:
    """The last one that is named: in the file's name, or else in its folder's."""
    return "".join(_TYPE_IN_NAME.findall(path)[-1:]).upper()


def bytes_by_type(header: Header) -> dict[str, int]:
    """The largest share first."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in header.tensors.values():
        sizes[tensor.type_name] += tensor.span.nbytes
    return dict(sizes.most_common())


def main_type(header: Header) -> str:
    """Stands in for a tag where the file's name has none."""
    return next(iter(bytes_by_type(header)), "F32")


def stem_of(name: str) -> str:
    """Without the suffix and the number of the part."""
    return _PART_NUMBER.sub("", name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name)


def tagged_models(paths: Iterable[str], named: str | None = None) -> list[Tagged]:
    """A file that is `named` counts as a model, whatever it is called."""
    sets = {parts_beside(path) for path in paths if path.lower().endswith(SUFFIX)}
    models = sorted(p for p in sets if has_part(p, named) or not _is_accessory(p[0]))
    tags = {parts: type_in(parts[0]) for parts in models}
    for longer_tag in (_file_tag, _path_tag):
        uses = collections.Counter(tag.lower() for tag in tags.values())
        unclear = [parts for parts, tag in tags.items() if not tag or uses[tag.lower()] > 1]
        tags |= {parts: longer_tag(parts[0]) for parts in unclear}
    return [Tagged(tag, parts) for parts, tag in tags.items()]


def with_tag(models: Sequence[Tagged], tag: str) -> list[Tagged]:
    exact = [model for model in models if model.tag.lower() == tag.lower()]
    return exact or [model for model in models if tag.lower() in model.loose_tags]


def is_part_of(first: str, path: str) -> bool:
    return has_part(parts_beside(first), path)


def has_part(parts: Iterable[str], path: str | None) -> bool:
    return path is not None and path.lower() in map(str.lower, parts)


def parts_beside(path: str) -> tuple[str, ...]:
    """The paths of all the parts, given that of any."""
    folder, slash, name = path.rpartition("/")
    return tuple(folder + slash + part for part in part_names(name))


def _is_accessory(path: str) -> bool:
    """A model may be named for the importance matrix that made it, but has a quantized type."""
    name = PurePosixPath(path).name.lower()
    is_matrix = "imatrix" in name and (name.startswith("imatrix") or "Q" not in type_in(name))
    return is_matrix or bool(_ACCESSORY.search(name))


def _file_tag(path: str) -> str:
    words = re.findall(r"[a-z0-9_]+(?:\.[a-z0-9_]+)*", stem_of(PurePosixPath(path).name).lower())
    return ("-".join(words)[-_LONGEST_STEM:].lstrip("._-") or "model") + SUFFIX


def _path_tag(path: str) -> str:
    return f"{zlib.crc32(path.encode(errors='replace')):08x}-{_file_tag(path)}"
