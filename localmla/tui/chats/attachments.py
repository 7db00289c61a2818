"""Text files that go with a message."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from localmla.errors import InputError
from localmla.files import expanded
from localmla.text import decode_text

MAX_BYTES = 4 * 2**20  # a million tokens or so
MAX_FILES = 256
_PROBE_BYTES = 4096


class Attachment(NamedTuple):
    name: str
    content: str


def typed_path(text: str) -> Path:
    """A file that is dropped on a terminal arrives in quotes."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return expanded(text)


def read_attachment(path: Path, name: str = "") -> Attachment:
    name = os.fsencode(name or path.name).decode(errors="replace")
    try:
        if not path.is_file():
            raise InputError(f"{path} is no file. Name a text file.")
        with path.open("rb") as file:
            data = file.read(_PROBE_BYTES)
            decode_text(data, name, is_whole=False)  # a folder may hold many large photos
            data += file.read(max(0, MAX_BYTES + 1 - len(data)))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    content = decode_text(data, name, is_whole=len(data) <= MAX_BYTES)
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES // 2**20} MiB. Attach a part of it.")
    if not content.strip():
        raise InputError(f"{name} is empty. Name another file.")
    return Attachment(name, content.strip("\n"))


def fenced(attachment: Attachment) -> str:
    return f"{attachment.name}:\n{in_fence(attachment.content)}"


def in_fence(text: str, language: str = "") -> str:
    """As a block of code that nothing in the text can close."""
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
