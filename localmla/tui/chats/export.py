"""A chat as a file: Markdown for the branch in view, JSON for all of it."""

import json
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from localmla.errors import InputError
from localmla.tui.chats.attachments import in_fence
from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.inert_markdown import inert_blocks, inert_line, inert_quote
from localmla.tui.terminal import printable

FORMAT_VERSION = 1
_UNESCAPED_CONTROLS = re.compile(r"[\x7f-\x9f]")  # which JSON allows, and a terminal obeys


def file_name(chat: Chat, suffix: str) -> str:
    return ("-".join(re.findall(r"\w+", chat.title.lower()))[:48].strip("-") or "chat") + suffix


def export(chat: Chat, path: Path) -> None:
    writer = {".md": _markdown, ".json": _json}.get(path.suffix.lower())
    if writer is None:
        raise InputError("End the name in .md for Markdown, or in .json.")
    try:
        _create_private(path, writer(chat).encode())
    except FileExistsError:
        raise InputError(f"{path} exists. Choose another name.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Choose another place.") from None


def _create_private(path: Path, data: bytes) -> None:
    """Only its owner can read the file, as with the history. It replaces nothing, even a link."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        path.unlink()
        raise


def _markdown(chat: Chat) -> str:
    def paragraphs() -> Iterator[str]:
        yield f"# {inert_line(chat.title)}"
        if chat.system:
            yield from ("## System", inert_blocks(chat.system))
        for message in chat.branch():
            yield f"## {_speaker(message)}"
            if reasoning := message.reasoning.strip():
                yield inert_quote(reasoning)
            for name, content in message.attachments:
                yield f"{inert_line(name)}:\n{in_fence(printable(content))}"
            yield inert_blocks(message.content)

    return "\n\n".join(filter(None, paragraphs())) + "\n"


def _speaker(message: Message) -> str:
    if message.role == "user":
        return "You"
    name = inert_line(message.model)
    name = f"Model {name}".strip() if name.lower() in ("", "you", "system") else name
    return f"{name}, edited by you" if message.is_edited else name


def _json(chat: Chat) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "title": chat.title,
        "system": chat.system,
        "created": _moment(chat.created),
        "branch": [message.id for message in chat.branch()],
        "messages": list(map(_described, chat.messages.values())),
    }
    text = json.dumps(document, indent=2, ensure_ascii=False)
    return _UNESCAPED_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _described(message: Message) -> dict[str, Any]:
    names = ["id", "parent", "role", "content"]
    if message.role == "assistant":
        names += ["reasoning", "model", "ending", "skipped", "details"]
    return {
        **{name: getattr(message, name) for name in names},
        "attachments": [each._asdict() for each in message.attachments],
        "created": _moment(message.created),
    }


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
