"""Draws one block. HTML stays text, and a link shows where it leads."""

import functools
import re
from collections.abc import Iterable, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.token import Token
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
_NARROWEST = 10  # that a table's column may be squeezed to


def draw_prose(block: Prose, width: int, look: Look) -> list[Line]:
    tokens = _parser().parse(block.text)
    # The parser drops what lies deeper than its limit.
    too_deep = any(
        each.level >= 2 * _DEEPEST for token in tokens for each in (token, *(token.children or ()))
    )
    if too_deep or len(tokens) > 3 * _TABLE_CELLS or _has_spare_cells(block.text, tokens):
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


def _has_spare_cells(text: str, tokens: Sequence[Token]) -> bool:
    """Whether a table has a row that is longer than its head. The parser drops the rest."""
    lines, columns = re.split(r"\r\n?|\n", text), 0
    for token in tokens:
        if token.type in ("table_open", "th_open"):
            columns = columns + 1 if token.type == "th_open" else 0
        elif token.type == "tr_open" and token.map and columns:
            row = lines[token.map[0]].lstrip("> \t").removeprefix("|")
            if any(cell.strip() for cell in escapedSplit(row)[columns:]):
                return True
    return False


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
            return _table(node, width, look)
    return _stacked(node.children, width, look)


def _table(node: SyntaxTreeNode, width: int, look: Look) -> list[Line]:
    head, *body = (row.children for section in node.children for row in section.children)
    names, *rows = ([_inline(cell, look) for cell in row] for row in (head, *body))
    widths = [max(cell.cell_len for cell in column) for column in zip(names, *rows, strict=True)]
    if sum(min(each, _NARROWEST) + 3 for each in widths) - 3 > width:
        return _records(names, rows, width, look)
    table = Table(box=box.SIMPLE_HEAD, border_style=look.muted, show_edge=False, pad_edge=False)
    for cell, name in zip(head, names, strict=True):
        side = str(cell.attrs.get("style", "left")).removeprefix("text-align:")
        table.add_column(name, justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*row)
    return lines_of(table, width)


def _records(names: list[Text], rows: list[list[Text]], width: int, look: Look) -> list[Line]:
    """A table that is too wide for columns: a line for each cell, and a rule above each row."""
    lines: list[Line] = []
    for row in rows or [[Text()] * len(names)]:
        lines += lines_of(Text("─" * width, look.line), width)
        for name, cell in zip(names, row, strict=True):
            label = f"{name.plain}: " if name else ""
            lines += lines_of(Text.assemble((label, f"bold {look.muted}"), cell), width)
    return lines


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
