"""Markdown in pieces, and a view whose work does not grow with the chat."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from localmla.chat.updates import Score
from localmla.tui.chats.chat import Message
from localmla.tui.chats.scores import ScoreLog
from localmla.tui.drawing.blocks import LONGEST_BLOCK, LONGEST_LINE, Splitter
from localmla.tui.drawing.look import DARK
from localmla.tui.drawing.page import Page, draw
from localmla.tui.drawing.scroll import Scroll
from localmla.tui.drawing.tokens import Run, Runs, lay_out

SCRAPS = ["\n", "\n\n", "```", "```py\n", "~~~", "- ", "1. ", "    ", "> ", "| a |\n|-|\n", "word "]
SCRAPS += ["**", "[", "](x)", "\x1b[2J", "&#13;", "\t", "漢", "#", "x" * 1200, "Yes. " * 300]
SCRAPS += ["  ```\n"]
markdown = st.lists(st.sampled_from(SCRAPS), max_size=30).map("".join)


def split(*pieces):
    splitter = Splitter()
    for piece in pieces:
        splitter.add(piece)
        splitter.blocks()
    return splitter


def drawn(text, width=40):
    return [line.text for block in split(text).blocks() for line in draw(block, width, DARK)]


def scroll_of(*texts):
    scroll = Scroll()
    scroll.width, scroll.height = 40, 10
    scroll.pages = [Page(Message("assistant", text, ending="stop")) for text in texts]
    return scroll


@given(markdown, st.integers(1, 700))
def test_blocks_are_small_and_the_same_however_the_text_arrives(text, step):
    blocks = split(text).blocks()
    assert split(*(text[n : n + step] for n in range(0, len(text), step))).blocks() == blocks
    assert all(len(block.text) <= LONGEST_BLOCK + LONGEST_LINE + 2 for block in blocks)


@settings(max_examples=40)
@given(markdown, st.integers(20, 100))
def test_any_text_is_drawn_without_control_characters(text, width):
    assert all(line.isprintable() for line in drawn(text, width))


@given(st.lists(st.sampled_from(["\n", "\n\n", "  ", "a = 1", "b" * 1500, "```\n"]), min_size=1))
def test_code_is_copied_exactly(scraps):
    code = "".join(scraps).replace("``````", "")
    assert split(f"Here:\n~~~py\n{code}\n~~~\nThere.").code(1) == code


def test_a_long_line_in_an_indented_fence_is_code_like_any_other():
    line = "x" * 2 * LONGEST_LINE
    assert split(f"1. Run:\n   ```\n   a\n\n   {line}\n   ```\n").code(1) == f"a\n\n{line}"


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 30)), min_size=1), st.integers(20, 99))
def test_a_table_loses_nothing_at_any_width(lengths, width):
    head = ["h" * length for length, _ in lengths]
    row = ["漢" * length for _, length in lengths]
    text = "".join(f"|{'|'.join(cells)}|\n" for cells in (head, "-" * len(head), row))
    lines = drawn(text, width)
    assert all("".join(lines).count(letter) == text.count(letter) for letter in "h漢")
    assert max(map(cell_len, lines)) <= width and "|" not in "".join(lines)


@pytest.mark.parametrize(
    "text",
    ["> " * 500 + "kept", "*a " * 300 + "kept" + " b*" * 300, "[a]: kept", "|a|\n|-|\n|`b|kept`|"],
    ids=range(4),
)
def test_nothing_is_dropped(text):
    assert "kept" in "".join(drawn(text, 100))


def test_a_long_table_keeps_its_head_and_a_list_its_numbers():
    table = drawn("| Name |\n|---|\n" + "| a row of the table |\n" * 200)
    assert sum("a row" in line for line in table) == 200 and "|" not in "".join(table)
    assert drawn("9. a\n   - b\n\n10. c") == ["9. a", "   • b", "", "10. c"]


def test_a_character_in_two_tokens_is_one_character():
    halves = ScoreLog()
    halves.extend(Score(0, "?", data, -1.0) for data in ("漢".encode()[:2], "漢".encode()[2:]))
    [run] = Runs().of(halves, None)
    assert "".join(text for text, _ in run.tokens) == "漢"


@given(st.lists(st.sampled_from([" a", "bb", "漢字", "c" * 30, "\n", "d\n\ne", ""]), min_size=1))
def test_tokens_are_wrapped_whole_and_in_order(tokens):
    lines = lay_out(Run(0, tuple((token, 0) for token in tokens)), 12)
    texts = ["".join(text for _, text in line) for line in lines]
    assert "".join("".join(texts).split()) == "".join("".join(tokens).split())
    assert max(map(cell_len, texts)) <= 12


@settings(max_examples=25)
@given(st.lists(st.integers(-30, 30), max_size=8))
def test_scrolling_is_a_window_on_all_the_lines(moves):
    scroll = scroll_of(*(f"Reply {n}\n\n" + f"- {n} of many\n" * n for n in range(8)))
    parts = [part for page in scroll.pages for part in page.parts(False)]
    lines = [line.text for part in parts for line in draw(part, 40, DARK)]
    top = last = len(lines) - 10
    for move in moves:
        scroll.move(move)
        top = max(0, min(top + move, last))
        assert [line.text for _, line in scroll.rows()] == lines[top : top + 10]


def test_only_what_is_in_view_is_drawn_and_only_the_open_block_again(monkeypatch):
    scroll = scroll_of(*("".join(f"Part {n} of {m}.\n\n" for n in range(200)) for m in range(500)))
    monkeypatch.setattr("localmla.tui.drawing.scroll.draw", counted := mock.Mock(wraps=draw))
    scroll.rows()
    assert (first := counted.call_count) <= 10
    scroll.pages[-1].message.content += "More"
    scroll.rows()
    assert counted.call_count == first + 1
