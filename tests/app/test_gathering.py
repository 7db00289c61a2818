"""Folders and patterns are attached, and names are completed."""

import pytest

from localmla.errors import InputError
from localmla.tui.chats import gathering
from localmla.tui.chats.gathering import gather
from tests.app.window import window
from tests.support.app_backend import Scripted

TEXTS = "src/a.py src/b.md src/deep/c.py source.txt app/[id]/page.js app/[id].js"
UNWANTED = "src/.env src/.git/config src/node_modules/x.py src/env/pyvenv.cfg"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in f"{TEXTS} {UNWANTED}".split():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"In {name}")
    monkeypatch.chdir(project := tmp_path / "project")
    (project / "src/logo.png").write_bytes(b"\x89PNG")
    (project / "src/circle").symlink_to(project)
    (project / "src/link.py").symlink_to(project / "src/.env")


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("src", "src/a.py src/b.md src/deep/c.py"),
        ("'src/deep/'", "deep/c.py"),
        ("src/*.py", "src/a.py"),
        ("**/*.py", "src/a.py src/deep/c.py"),
        ("s*/**/**/?.py", "src/a.py src/deep/c.py"),
        ("../project/src/[ab].*", "src/a.py src/b.md"),
        ("src/.e*", "src/.env"),
        ("src/node_modules", "node_modules/x.py"),
        ("app/[id].js", "[id].js"),
        ("app/[id]/*", "[id]/page.js"),
    ],
)
def test_what_a_text_means(typed, names):
    assert [each.name for each in gather(typed).attachments] == names.split()


@pytest.mark.parametrize(
    ("typed", "limit", "advice"),
    [
        ("*.rs", None, "no text file in"),
        ("src/*.png", None, "only src/logo.png"),
        ("no/such/*", None, "no text file in"),
        ("", None, "is no file"),
        ("src", "MAX_FILES", "over 2 text files"),
        ("src", "MAX_BYTES", "MiB of text"),
        ("**/*.rs", "MAX_ENTRIES", "over 2 names"),
    ],
)
def test_nothing_or_too_much_is_refused(typed, limit, advice, monkeypatch):
    if limit:
        monkeypatch.setattr(gathering, limit, 2)
    with pytest.raises(InputError, match=advice):
        gather(typed)


@pytest.mark.anyio
async def test_a_folder_is_completed_and_attached_once():
    backend = Scripted()
    async with window(backend) as w:
        await w.press("ctrl+f", "s")
        await w.sees("source.txt  src/")
        await w.press("r", "tab")
        await w.sees("a.py  b.md")
        await w.press("enter")
        await w.sees("Left out, as no text that can be sent: src/logo.png.")
        await w.press("ctrl+f")
        await w.paste("**/*.py")
        await w.sees("2 files: src/a.py  src/deep/c.py")
        await w.press("enter")
        await w.say("Review.")
    fenced = [f"{name}:\n```\nIn {name}\n```" for name in TEXTS.split()[:3]]
    assert backend.asked[0][0] == [("user", "\n\n".join([*fenced, "Review."]))]
