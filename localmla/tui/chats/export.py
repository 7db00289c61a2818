"""A chat as a file: Markdown for the branch in view, JSON for all of it."""

import json
import re
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from localmla.errors import InputError
from localmla.files import replace_file
from localmla.tui.chats.chat import Chat, Message

FORMAT_VERSION = 1


def file_name(chat: Chat, suffix: str) -> str:
    return ("-".join(re.findall(r"\w+", chat.title.lower()))[:48].strip("-") or "chat") + suffix


def export(chat: Chat, path: Path) -> None:
    writer = {".md": _markdown, ".json": _json}.get(path.suffix.lower())
    if writer is None:
        raise InputError("End the name in .md for Markdown, or in .json.")
    try:
        if path.exists():
            raise InputError(f"{path} exists. Choose another name.")
        replace_file(path, writer(chat).encode())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Choose another place.") from None


def _markdown(chat: Chat) -> str:
    def paragraphs() -> Iterator[str]:
        yield f"# {chat.title}"
        if chat.system:
            yield from ("## System", chat.system)
        for message in chat.branch():
            yield f"## {message.model or 'You'}"
            yield textwrap.indent(message.reasoning.strip(), "> ", lambda _: True)
            yield message.whole_text

    return "\n\n".join(filter(None, paragraphs())) + "\n"


def _json(chat: Chat) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "title": chat.title,
        "system": chat.system,
        "created": _moment(chat.created),
        "branch": [message.id for message in chat.branch()],
        "messages": list(map(_described, chat.messages.values())),
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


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
