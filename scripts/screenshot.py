"""Holds a chat with Granite, and writes its picture to docs/chat.png.

.venv/bin/python scripts/screenshot.py

It needs granite-moe-1b installed, rsvg-convert (librsvg) and the font Fira Code.
"""

import asyncio
import contextlib
import subprocess
import tempfile
from pathlib import Path

from localmla.engine.options import Options
from localmla.store.install import installed_folder
from localmla.tui.app import ChatApp
from localmla.tui.backends.local import LocalBackend
from localmla.tui.chats.history import FILE_NAME, History
from localmla.tui.meter import Meter
from localmla.tui.session import Session

MODEL, SIZE = "granite-moe-1b", (124, 40)
PICTURE = Path(__file__).parents[1] / "docs" / "chat.png"
QUESTIONS = (
    "In two sentences, what is a mixture-of-experts model?",
    "Write a short Python function that picks the k highest of a list of scores.",
)


async def converse(history: History) -> str:
    app = ChatApp(Session(LocalBackend(Options()), history, Meter()), MODEL)
    async with app.run_test(size=SIZE) as pilot:
        while not app.session.model:  # or Enter would open the list of models
            await pilot.pause(0.1)
        for question in QUESTIONS:
            app.main.composer.put(question)
            await pilot.press("enter")
            while any(not worker.is_finished for worker in app.workers):
                await asyncio.sleep(0.5)
        if len(app.session.chat.messages) < 2 * len(QUESTIONS):
            raise SystemExit(f"{MODEL} has not answered. Try it with `localmla run`.")
        await pilot.pause()
        return app.export_screenshot(title="localmla chat")


def main() -> None:
    installed_folder(MODEL)  # says so if there is none
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(History(Path(folder) / FILE_NAME)) as history,
    ):
        drawing = asyncio.run(converse(history))
    # librsvg would drop leading spaces, and it does not fit text to the width of its cells.
    drawing = drawing.replace("<text ", '<text xml:space="preserve" ').replace("&#160;", " ")
    drawing = drawing.replace("font-size: 20px", "font-size: 19.83px")
    subprocess.run(["rsvg-convert", "--output", PICTURE], input=drawing.encode(), check=True)


if __name__ == "__main__":
    main()
