"""Reads UTF-8 text, or says what the bytes are instead."""

import codecs
import re

from localmla.errors import InputError, LocalmlaError

_ONLY_TEXT = "localmla reads only text."
_IS_UTF16 = "is not UTF-8 text but UTF-16. Save it as UTF-8."
_NOT_TEXT = {  # by a pattern of the first bytes
    rb"\x89PNG": f"is a PNG image. {_ONLY_TEXT}",
    rb"\xff\xd8\xff": f"is a JPEG image. {_ONLY_TEXT}",
    rb"GIF8[79]a.{0,64}\0": f"is a GIF image. {_ONLY_TEXT}",
    rb"RIFF....WEBP": f"is a WebP image. {_ONLY_TEXT}",
    rb"%PDF-\d": "is a PDF. Take its text out first, as with pdftotext.",
    rb"PK\x03\x04": "is a ZIP archive or an office document. Unpack it, or save it as plain text.",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY&SY": "is compressed. Unpack it first.",
    rb"PAR1\x15": "is a Parquet table. Export it as text or JSON Lines.",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "is not UTF-8 text but UTF-32. Save it as UTF-8.",
    rb"\xff\xfe|\xfe\xff": _IS_UTF16,
    rb"([\t\n\r -~]\0){4}|(\0[\t\n\r -~]){4}": _IS_UTF16,  # with no byte order mark
}


def decode_text(
    data: bytes, name: object, error: type[LocalmlaError] = InputError, is_whole: bool = True
) -> str:
    """Without any byte order mark, and with `\\n` at the end of each line.

    Data that is not whole is the start of something longer, and may end inside a character.
    """
    for start, complaint in _NOT_TEXT.items():
        if re.match(start, data, re.DOTALL):
            raise error(f"{name} {complaint}")
    if b"\0" in data:
        raise error(f"{name} holds binary data. {_ONLY_TEXT}")
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=is_whole)
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise error(f"{name} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
