"""Reads the text that calibration and `eval` take."""

import json
import re
from pathlib import Path
from typing import Any

from localmla.chat.messages import Message, check_messages
from localmla.errors import InputError
from localmla.sizes import MIB
from localmla.text import decode_text

Document = str | list[Message]
MAX_FILE_BYTES = 256 * MIB

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*\{.{0,1000}"(text|messages)"\s*:')
_FORM = 'Give one object a line: {"text": "..."} or {"messages": [{"role": ..., "content": ...}]}.'


def read_documents(path: Path) -> list[Document]:
    """Plain text is one document. JSON Lines are known by their suffix or their first line."""
    text = _read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        lines = enumerate(text.split("\n"), 1)
        documents = [_parse(line, f"{path}, line {n}") for n, line in lines if line.strip()]
    else:
        documents = [text.strip("\n")]
    documents = [found for found in documents if not isinstance(found, str) or found.strip()]
    if not documents:
        raise InputError(f"{path} holds no text. Name a file that has some.")
    return documents


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a file of plain text or JSON Lines.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over {MAX_FILE_BYTES // MIB} MiB. Give a part of it; 1 MiB is plenty."
        )
    return decode_text(path.read_bytes(), path)


def _parse(line: str, place: str) -> Document:
    try:
        record = json.loads(line)
    except RecursionError:
        raise InputError(f"{place} is nested too deeply. {_FORM}") from None
    except ValueError as error:
        raise InputError(f"{place} is not JSON ({getattr(error, 'msg', error)}). {_FORM}") from None
    if not isinstance(record, dict):
        raise InputError(f"{place} is not an object. {_FORM}")
    if record.get("messages") is not None:
        return _chat(record["messages"], place)
    text = record.get("text")
    if not isinstance(text, str):
        raise InputError(f'{place} has no "text" string and no "messages". {_FORM}')
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{place} is not valid Unicode. Remove its unpaired \\u escape.")
    return text


def _chat(messages: Any, place: str) -> list[Message]:
    try:
        check_messages(messages)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return list(messages)
