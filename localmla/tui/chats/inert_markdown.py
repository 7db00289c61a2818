"""Makes Markdown that someone else wrote safe to put in a document of ours.

What is harmless stays as it was written. A block that a renderer could obey (HTML, an image, a
link to a script) goes into a code fence, where it can still be read. Headings are moved below
the document's own, and nothing is left open that could swallow what follows.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from localmla.tui.chats.attachments import in_fence
from localmla.tui.terminal import printable

_OWN_HEADING_LEVELS = 2  # the document's title and its turns
_MAX_NESTING = 16  # markdown-it reads nothing that lies 20 levels deep
_LIVE_TOKENS = ("html_block", "html_inline", "image", "definition")
_MAY_BE_LIVE = re.compile(r"<[A-Za-z/!?]|!\[|\]\(")  # to a renderer that is less strict
_WEB_LINK = re.compile(r"https?://|mailto:|[^:]*$", re.IGNORECASE)
_INLINE_MARKUP = re.compile(r"[\\`*_\[\]<>&#~|$]")


class _TrustingParser(MarkdownIt):
    """Takes HTML and every link, as the least careful renderer would."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"inline_definitions": True})

    def validateLink(self, url: str) -> bool:
        return True


# A table's bars cut through code spans, so the two read some text differently.
_WITH_TABLES, _WITHOUT_TABLES = _TrustingParser().enable("table"), _TrustingParser()


def inert_line(text: str) -> str:
    """A title or a name, with no markup at all."""
    return _INLINE_MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))


def inert_blocks(text: str) -> str:
    text = printable(text).strip("\n")
    if _is_inert(text):
        return text
    lines, mended, done = text.split("\n"), [], 0
    for tokens in _top_level_blocks(_WITH_TABLES.parse(text)):
        assert tokens[0].map
        start, end = tokens[0].map
        source = "\n".join(lines[start:end]).rstrip("\n")
        mended += [*lines[done:start], _mended(source, tokens)]
        done = start + source.count("\n") + 1
    # One block can change how the next is read, so the whole is checked again.
    return result if _is_inert(result := "\n".join(mended)) else in_fence(text)


def inert_quote(text: str) -> str:
    """Tabs go, because behind the mark of a quote they would indent by less."""
    lines = inert_blocks(printable(text).expandtabs(4)).split("\n")
    return "\n".join(f"> {line}" for line in lines)


def _top_level_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _mended(source: str, tokens: list[Token]) -> str:
    first = tokens[0]
    if first.type == "heading_open":
        level = min(6, int(first.tag[1]) + _OWN_HEADING_LEVELS)
        lowered = f"{'#' * level} {' '.join(tokens[1].content.split())}"
        return lowered if _is_inert(lowered) else in_fence(source)
    if _is_inert(source):
        return source
    if first.type == "fence":  # which was never closed
        language = re.findall(r"^[\w+#.-]*", first.info.strip())[0]
        return in_fence(first.content.removesuffix("\n"), language)
    return in_fence(source)


def _is_inert(text: str) -> bool:
    for parser in (_WITH_TABLES, _WITHOUT_TABLES):
        *tokens, last = parser.parse(f"{text}\n\n***")  # the rule stands for whatever follows
        if last.type != "hr" or any(map(_is_live, tokens)):
            return False
    return True


def _is_live(token: Token) -> bool:
    match token.type:
        case "heading_open" if int(token.tag[1]) <= _OWN_HEADING_LEVELS:
            return True
        case "link_open" if not _WEB_LINK.match(str(token.attrs["href"])):
            return True
        case "text" if _MAY_BE_LIVE.search(token.content):
            return True
    is_live = token.type in _LIVE_TOKENS or token.level > _MAX_NESTING
    return is_live or any(map(_is_live, token.children or ()))
