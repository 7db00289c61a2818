"""Drives the app with keys and the mouse, and reads its screen."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

from textual import events

from localmla.files import home
from localmla.tui.app import ChatApp
from localmla.tui.chats.history import FILE_NAME, History
from localmla.tui.meter import Meter
from localmla.tui.session import Session

SMALL, LARGE = (80, 24), (160, 48)
SNAPSHOTS = Path(__file__).with_name("snapshots")


def stored():
    return contextlib.closing(History(home() / FILE_NAME))


class Window:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.session = app, pilot, app.session
        self.press = pilot.press

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def draft(self):
        return self.app.main.composer.text

    async def until(self, condition, timeout_s=60):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await asyncio.sleep(0.02)
                return
        raise AssertionError(f"It never came about. The screen:\n{self.text}")

    async def sees(self, words):
        await self.until(lambda: words in self.text)

    async def loses(self, words):
        await self.until(lambda: words not in self.text)

    async def rests(self):
        await self.pilot.pause()
        await self.until(lambda: all(worker.is_finished for worker in self.app.workers))
        await self.pilot.pause()

    async def rattle(self, *keys):
        """With no pause between them, as they come over a slow line."""
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.pilot.pause()

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause()

    async def enter(self, text):
        await self.paste(text)
        await self.press("enter")

    async def say(self, text):
        await self.enter(text)
        await self.rests()

    async def command(self, title):
        await self.press("ctrl+p")
        await self.paste(title)
        await self.until(lambda: self.text.count(title) > 1)
        await self.press("enter")
        await self.pilot.pause()

    def where(self, words):
        """Of their last appearance."""
        y = max(y for y, line in enumerate(self.lines) if words in line)
        return self.lines[y].rindex(words), y

    def style_of(self, words):
        return self.app.screen.get_style_at(*self.where(words))

    async def click(self, words, right=0):
        x, y = self.where(words)
        await self.pilot.click(offset=(x + right, y))

    async def matches(self, name):
        """UPDATE_SNAPSHOTS=1 writes them anew."""
        path = SNAPSHOTS / "{}-{}x{}.txt".format(name, *self.app.size)
        if os.environ.get("UPDATE_SNAPSHOTS"):
            await self.pilot.pause(0.5)
            path.write_text(self.text + "\n", "utf-8")
        wanted = path.read_text("utf-8").removesuffix("\n")
        with contextlib.suppress(AssertionError):
            await self.until(lambda: self.text == wanted, timeout_s=10)
        assert self.text == wanted


@contextlib.asynccontextmanager
async def window(backend, size=SMALL, resume=False, waits=True, notifications=False, **options):
    with stored() as history:
        session = Session(
            backend, history, Meter(backend.clock) if hasattr(backend, "clock") else Meter()
        )
        if resume:
            session.open(history.latest())
        app = ChatApp(session, **options)
        async with app.run_test(size=size, notifications=notifications) as pilot:
            opened = Window(app, pilot)
            if waits:
                await opened.until(lambda: session.profile)
                await opened.rests()
            yield opened


def restore_first_history():
    """The file of schema 1, which is never written again."""
    home().mkdir(parents=True, exist_ok=True)
    shutil.copyfile(Path(__file__).parents[1] / "fixtures/history-1.sqlite", home() / FILE_NAME)
