"""A file that cannot go with a message is refused for what it is."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from localmla.errors import InputError
from localmla.text import decode_text
from localmla.tui.chats.attachments import MAX_BYTES, read_attachment
from tests.app.window import window
from tests.support.app_backend import Scripted


def picture(kind):
    Image.new("RGB", (8, 8), "teal").save(file := io.BytesIO(), kind)
    return file.getvalue()


def office_document():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<p>Hello</p>")
    return file.getvalue()


CAUSES = [
    *((picture(kind), f"is a {kind} image") for kind in ("PNG", "JPEG", "GIF", "WebP")),
    (picture("PNG") + bytes(MAX_BYTES), "is a PNG image"),
    (picture("PDF"), "is a PDF"),
    (b"%PDF-1.4\nall in ASCII\n%%EOF\n", "is a PDF"),
    (picture("BMP"), "holds binary data"),
    (office_document(), "office document"),
    *((module.compress(b"Hello"), "is compressed") for module in (gzip, bz2, lzma)),
    *(("Hello".encode(name), "but UTF-16. Save") for name in ("utf-16", "utf-16-le", "utf-16-be")),
    ("Hello".encode("utf-32"), "but UTF-32. Save"),
    ("one\ntwo\ncafé".encode("cp1252"), r"\(see line 3\). Save it as UTF-8"),
    ("é".encode() * MAX_BYTES, "is over 4 MiB"),
]


@pytest.mark.parametrize(("content", "cause"), CAUSES, ids=[cause for _, cause in CAUSES])
def test_the_refusal_names_the_real_cause(tmp_path, content, cause):
    (tmp_path / "file.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_attachment(tmp_path / "file.txt")


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_text_is_read_whatever_its_line_ends(lines, line_end, encoding):
    assert decode_text(line_end.join(lines).encode(encoding), "It") == "\n".join(lines)


@pytest.mark.anyio
async def test_a_screenshot_is_refused_in_the_dialog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shot.png").write_bytes(picture("PNG"))
    async with window(Scripted()) as w:
        await w.press("ctrl+f")
        await w.enter("shot.png")
        await w.sees("shot.png is a PNG image. localmla reads only text.")
