"""Text files that go with a message."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from localmla.errors import InputError
from localmla.files import expanded

MAX_BYTES = 4 * 2**20  # a million tokens or so
MAX_FILES = 32


class Attachment(NamedTuple):
    name: str
    content: str


def typed_path(text: str) -> Path:
    """A file that is dropped on a terminal arrives in quotes."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return expanded(text)


def read_attachment(path: Path) -> Attachment:
    name = os.fsencode(path.name).decode(errors="replace")
    try:
        if not path.is_file():
            raise InputError(f"{path} is no file. Name a text file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{name} is over {MAX_BYTES // 2**20} MiB. Attach a part of it.")
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    if "\0" in content:
        raise InputError(f"{name} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    if not content.strip():
        raise InputError(f"{name} is empty. Name another file.")
    return Attachment(name, content.strip("\n"))


def fenced(attachment: Attachment) -> str:
    """In a fence that nothing in the file can close."""
    fence = "`" * max([2, *map(len, re.findall("`+", attachment.content))]) + "`"
    return f"{attachment.name}:\n{fence}\n{attachment.content}\n{fence}"
