"""Images, audio and files. A text file is read, and anything else becomes a note."""

import base64
import re
from typing import Any

from localmla.server.apis.history.parts import (
    Unreadable,
    as_object,
    as_text,
    first_of,
    joined,
    kind_of,
)

_NOUNS = {
    **dict.fromkeys(("image", "image_url", "image_file", "input_image"), "An image"),
    **dict.fromkeys(("output_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "An audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "A file"),
    **dict.fromkeys(("media", "resource"), "A file"),
}
_PAYLOADS = ("file", "file_data", "file_id", "file_url", "source", "data", "base64", "url")
_DATA_URL = re.compile(r"data:([^;,]*)[^,]{0,100};base64,")
_MAX_LABEL_CHARACTERS = 200


def is_attachment(part: Any) -> bool:
    """A tool that lists a folder may call an entry a `file` too, but gives no content with it."""
    kind = kind_of(part)
    return kind in _NOUNS and (kind != "file" or any(name in part for name in _PAYLOADS))


def read_attachment(part: dict[str, Any], place: str) -> str | Unreadable:
    kind = kind_of(part)
    fields = part | as_object(first_of(part, "source", kind))  # each API nests it in its own way
    label = as_text(first_of(fields, "title", "filename"))
    if _NOUNS[kind] == "A file" and (text := _plain_text(fields)) is not None:
        return joined((label, as_text(fields.get("context")), text))
    address = as_text(first_of(fields, "url", "file_url", "image_url"))
    label = (label or (address if address.startswith("http") else ""))[:_MAX_LABEL_CHARACTERS]
    note = f"[{_NOUNS[kind]} was here{f' ({label})' if label else ''}. You can read only text.]"
    problem = (
        f" is of the kind {kind!r}, which is not supported: the model reads only text. "
        "Send the message without it, or go on with another message."
    )
    return Unreadable(note, place, problem, part)


def _plain_text(fields: dict[str, Any]) -> str | None:
    text = fields.get("data") if kind_of(fields) == "text" else fields.get("text")
    if isinstance(text, str) and (text or kind_of(fields) == "text"):
        return text
    data = as_text(first_of(fields, "file_data", "data", "base64", "url"))
    media_type = as_text(first_of(fields, "media_type", "mime_type", "mimeType", "mediaType"))
    if head := _DATA_URL.match(data):
        media_type, data = head[1], data[head.end() :]
    if not data or not media_type.startswith(("text/", "application/json")):
        return None
    try:
        return base64.b64decode(data, validate=True).decode("utf-8-sig")
    except ValueError:
        return None
