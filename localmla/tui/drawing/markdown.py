"""Draws one block. HTML stays text, and a link shows where it leads."""

import functools
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import _TokenType
from pygments.util import ClassNotFound
from rich import box
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from localmla.tui.drawing.blocks import Code, Prose
from localmla.tui.drawing.lines import Line, indented, lines_of, link, literal, one_line
from localmla.tui.drawing.look import Look
from localmla.tui.terminal import printable

_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike"}
_DEEPEST = 12  # levels of lists and quotes
_TABLE_CELLS = 600  # beyond which laying a table out would hold up a frame


def draw_prose(block: Prose, width: int, look: Look) -> list[Line]:
    tokens = _parser().parse(block.text)
    # The parser drops what lies deeper than its limit.
    too_deep = any(
        each.level >= 2 * _DEEPEST for token in tokens for each in (token, *(token.children or ()))
    )
    if too_deep or len(tokens) > 3 * _TABLE_CELLS:
        return lines_of(literal(block.text.rstrip()), width)
    return _stacked(SyntaxTreeNode(tokens).children, width, look)


def draw_code(block: Code, width: int, look: Look) -> list[Line]:
    lines = []
    if block.is_first:
        copy = link(f"copy {block.number}", look.muted, "copy_code", block.number)
        head = one_line(block.language or "text", look.muted)
        head.truncate(max(1, width - 3 - len(copy)), overflow="ellipsis", pad=True)
        lines = lines_of(Text.assemble(head, " ", copy), width - 1, look.surface)
    if block.text:
        text = Text(overflow="fold")
        for kind, piece in _lexer(block.language.lower()).get_tokens(printable(block.text)):
            text.append(piece, _token_style(look.syntax, kind))
        text.remove_suffix("\n")
        lines += lines_of(text, width - 1, look.surface)
    return indented(lines, Segment(" ", Style(bgcolor=look.surface)))


@functools.cache
def _parser() -> MarkdownIt:
    # A reference may be defined in another block, so its definition is shown and not used.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 2 * _DEEPEST + 1})
    return parser.enable(["table", "strikethrough"]).disable("reference")


@functools.lru_cache(64)
def _lexer(language: str) -> Lexer:
    try:
        lexer: Lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        lexer = TextLexer(stripnl=False)
    return lexer


@functools.cache
def _token_style(syntax: str, kind: _TokenType) -> Style:
    styles = get_style_by_name(syntax)
    while not styles.styles_token(kind) and kind.parent is not None:
        kind = kind.parent
    color = styles.style_for_token(kind)["color"]
    return Style(color=f"#{color}" if color else None)


def _stacked(nodes: Iterable[SyntaxTreeNode], width: int, look: Look) -> list[Line]:
    lines: list[Line] = []
    tight = True
    for node in nodes:
        if not tight:
            lines.append([])
        lines += _draw(node, width, look)
        tight = node.type == "list_item" or (node.type == "paragraph" and node.hidden)
    return lines


def _draw(node: SyntaxTreeNode, width: int, look: Look) -> list[Line]:
    match node.type:
        case "paragraph":
            return lines_of(_inline(node, look), width)
        case "heading":
            style = f"bold {look.primary}" if node.tag in ("h1", "h2") else "bold"
            return lines_of(_inline(node, look, style), width)
        case "list_item":
            mark = f"{node.info}. " if node.info else "• "
            lines = _stacked(node.children, width - len(mark), look) or [[]]
            return indented(lines, Segment(mark, Style(color=look.muted)), Segment(" " * len(mark)))
        case "blockquote":
            lines = _stacked(node.children, width - 2, look) or [[]]
            return indented(lines, Segment("│ ", Style(color=look.muted)))
        case "fence" | "code_block":
            return draw_code(Code(node.content, False, node.info.strip(), 0, False), width, look)
        case "hr":
            return lines_of(Text("─" * width, look.line), width)
        case "table":
            return lines_of(_table(node, look), width)
    return _stacked(node.children, width, look)


def _table(node: SyntaxTreeNode, look: Look) -> Table:
    head, *rows = (row.children for section in node.children for row in section.children)
    table = Table(box=box.SIMPLE_HEAD, border_style=look.muted, show_edge=False, pad_edge=False)
    for cell in head:
        side = str(cell.attrs.get("style", "left")).removeprefix("text-align:")
        table.add_column(_inline(cell, look), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(_inline(cell, look) for cell in row))
    return table


def _inline(node: SyntaxTreeNode, look: Look, style: str = "") -> Text:
    text = Text(style=style)
    for child in node.children:
        match child.type:
            case "text":
                text.append(printable(child.content))
            case "code_inline":
                text.append(printable(child.content), look.ram)
            case "softbreak" | "hardbreak":
                text.append("\n")
            case "link" | "image":
                target = str(child.attrs.get("href", child.attrs.get("src")))
                text.append(label := _inline(child, look, f"underline {look.primary}"))
                if label.plain != target:
                    text.append(f" ({printable(target)})", look.muted)
            case kind:
                text.append(_inline(child, look, _INLINE_STYLES.get(kind, "")))
    return text
