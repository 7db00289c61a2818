"""An export shows what was said, whoever renders it, and touches nothing else."""

import json
import os
import re
import stat
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from localmla.errors import InputError
from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.export import export, file_name

FORMATTING = "p a em strong s code pre br hr blockquote ul ol li table thead tbody tr th td"
HARMLESS = {*FORMATTING.split(), "h1", "h2", "h3", "h4", "h5", "h6"}
PIECES = [
    *("\n", "\n", "\n\n", "\r", " ", "    ", "\t", "word", "`", "```", "````", "~~~", "\\", "|"),
    *("## You", "# ", "You\n---", "===", "> ", "- ", "1. ", "a|b\n-|-\n", ">" * 30, "[" * 30),
    *("<img src=x onerror=alert(1)>", "<script>", "<!--", "<div", "<pre>", "<h2>You</h2>"),
    *("![x](http://host.invalid/x)", "![x]", "[x]", "[x]: http://host.invalid/x", "[a][", "]"),
    *("[x](javascript:alert(1))", "<javascript:x>", "\x1b]52;c;eA==\x07", "\x9b2J", "\0"),
]
HOSTILE = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


class Page(HTMLParser):
    """What a browser gets from a renderer that passes HTML and every link through."""

    def __init__(self, markdown, extensions=("table", "strikethrough")):
        super().__init__()
        self.tags, self.links, self.turns, self.text = [], [], [], ""
        renderer = MarkdownIt("commonmark", {"maxNesting": 200}).enable(list(extensions))
        renderer.validateLink = lambda _: True
        self.feed(html := renderer.render(markdown))
        self.turns = re.findall("<h2>(.*?)</h2>", html, re.DOTALL)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def conversation(question, reply, reasoning="", title="Title", system="", file="a.txt"):
    chat = Chat(title, system)
    for message in (
        Message("user", question, (Attachment(file, question),)),
        Message("assistant", reply, reasoning=reasoning, model="tiny"),
        Message("user", "The last word"),
    ):
        message.parent = chat.leaf
        chat.add(message)
    return chat


def exported(chat, folder, name="chat.md"):
    (folder / name).unlink(missing_ok=True)
    export(chat, folder / name)
    return (folder / name).read_bytes().decode()


@settings(max_examples=200)
@given(HOSTILE, HOSTILE, HOSTILE, HOSTILE, HOSTILE)
@example("", "", "\t<img src=x onerror=alert(1)>", "", "")
@example("", "`a\n<div onclick=x>`", "", "", "")
@example("", "a|b\n-|-\n`x|<script>`", "", "", "")
@example("[x]: http://host.invalid/x", "![x]", "", "", "")
def test_text_stays_text(tmp_path_factory, question, reply, reasoning, title, name):
    chat = conversation(question, reply, reasoning, title, f"Be brief. {title}", name)
    folder = tmp_path_factory.getbasetemp()
    markdown, document = exported(chat, folder), exported(chat, folder, "chat.json")
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", markdown + document)
    assert json.loads(document)["messages"][1]["content"] == reply
    for page in (Page(markdown), Page(markdown, ())):
        assert page.turns == ["System", "You", "tiny", "You"] and page.tags.count("h1") == 1
        assert set(page.tags) <= HARMLESS and page.text.endswith("You\nThe last word\n")
        assert all(link.startswith("http") for link in page.links)


@pytest.mark.parametrize(
    "text", ["<img src=x onerror=alert(1)>", "<!-- hidden", "![x](http://host.invalid/x)", "[a]: b"]
)
def test_what_is_disarmed_can_still_be_read(tmp_path, text):
    page = Page(exported(conversation("Hi", f"**Look**\n\n{text}", title=text), tmp_path))
    assert page.text.count(text) == 2 and "strong" in page.tags


def test_ordinary_markdown_is_kept_as_it_was_written(tmp_path):
    reply = (
        "Use `vector<int>` if a < b, as [this](https://example.org/a_b) says: \\(x_1\\).\n\n"
        "1. One\n   ```html\n   <b>## Bold</b>\n   ```\n2. Two\n\n| a | b |\n|---|---|\n| 1 | 2 |"
    )
    markdown = exported(conversation("Hi", f"## Steps\n{reply}\n\n```py\nopen("), tmp_path)
    assert f"## tiny\n\n#### Steps\n{reply}\n\n```py\nopen(\n```\n\n## You" in markdown


@pytest.mark.parametrize("model", ["", "You", "system", "x\n\n## You"])
def test_no_model_passes_for_the_user(tmp_path, model):
    chat = Chat("Title")
    chat.add(Message("assistant", "I agree.", model=model))
    [turn] = Page(exported(chat, tmp_path)).turns
    assert turn.lower() not in ("you", "system")


@pytest.mark.parametrize("name", ["chat.md", "chat.json"])
def test_only_its_owner_can_read_it(tmp_path, name):
    former = os.umask(0)
    try:
        export(Chat("Title"), tmp_path / name)
    finally:
        os.umask(former)
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_nothing_of_the_users_is_replaced(tmp_path):
    (tmp_path / "link.md").symlink_to("not-mounted/notes.md")
    (neighbour := tmp_path / "new.md.localmla-draft").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        export(Chat("Title"), tmp_path / "link.md")
    export(Chat("Title"), tmp_path / "new.md")
    assert (tmp_path / "link.md").is_symlink() and neighbour.read_text() == "mine"


@given(st.text() | HOSTILE | st.just("𠀀" * 80) | st.just("../../.bashrc"))
def test_any_title_suggests_a_plain_file_name(title):
    name = file_name(Chat(title), ".md")
    assert re.fullmatch(r"\w[\w-]*\.md", name) and len(name.encode()) < 255
