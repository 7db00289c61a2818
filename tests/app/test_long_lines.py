"""A very long line is edited like any other, and no key has to wrap all of it."""

import random

import pytest

from localmla.tui.widgets import long_lines
from tests.app.window import window
from tests.support.app_backend import Scripted

pytestmark = pytest.mark.anyio
LONGEST_PIECE = 3 * long_lines.PIECE_CHARACTERS


def longest_piece(w):
    return max(map(len, w.app.main.composer.document.lines))


@pytest.mark.parametrize("unit", ["x", "漢字 a\tb "])
async def test_a_pasted_line_is_held_in_pieces_and_sent_whole(unit):
    line, backend = (unit * 199_000)[:199_000], Scripted(context=10**6)
    async with window(backend) as w:
        await w.paste(line)
        await w.press("!")
        assert longest_piece(w) <= LONGEST_PIECE and "!" in w.text
        await w.press("enter")
        await w.rests()
        assert backend.asked[0][0] == [("user", f"{line}!")]
        await w.press("up")
        assert w.draft == f"{line}!" and longest_piece(w) <= LONGEST_PIECE
        await w.press("f7", "ctrl+x")
        assert (w.app.clipboard, w.draft) == (f"{line}!", "")


async def test_a_line_that_grows_bit_by_bit_is_held_in_pieces_too():
    async with window(Scripted()) as w:
        for number in range(20):
            w.app.main.composer.insert("x" * 1500, (0, 0) if number % 2 else None)
        assert w.draft == "x" * 30_000 and longest_piece(w) <= LONGEST_PIECE


@pytest.mark.parametrize("seed", range(3))
async def test_seams_change_no_edit_and_no_undo(seed):
    rng, model = random.Random(seed), ""
    async with window(Scripted()) as w:
        editor = w.app.main.composer
        for _ in range(120):
            row = rng.randrange(editor.document.line_count)
            length = len(editor.document[row])
            editor.move_cursor((row, rng.choice([0, length, rng.randint(0, length)])))
            at = len(editor.get_text_range((0, 0), editor.cursor_location))
            editor.history.checkpoint()
            before, deed = model, rng.choice(["insert", "left", "right"])
            if deed == "insert":
                size = rng.choice([1, 1, 50, 5000])
                text = "".join(rng.choices("ab \n", [500, 500, 100, 0.2], k=size))
                editor.insert(text)
                model = model[:at] + text + model[at:]
            elif deed == "left":
                editor.action_delete_left()
                model = model[: max(at - 1, 0)] + model[at:]
            else:
                editor.action_delete_right()
                model = model[:at] + model[at + 1 :]
            assert editor.text == model
            if model != before and rng.random() < 0.3:
                editor.undo()
                assert editor.text == before
                editor.redo()
                assert editor.text == model
        assert editor.document.line_count > model.count("\n") + 1  # there were seams


@pytest.mark.parametrize("key", ["ctrl+o", "ctrl+f", "ctrl+p"])
async def test_a_box_of_one_line_takes_no_huge_paste_and_no_escape(key):
    async with window(Scripted(), notifications=True) as w:
        await w.press(key)
        await w.paste("x" * 199_000)
        await w.paste("a\x1b[2J")
        assert w.app.focused.value == r"a\x1b[2J"
        await w.sees("too long for this box")
