"""`localmla chat`."""

import functools
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar

from textual import events, on, work
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Input

from localmla.errors import LocalmlaError
from localmla.platform.processes import before_hang_up, on_termination
from localmla.tui.backends.backend import Backend
from localmla.tui.chats.knobs import PRESETS
from localmla.tui.drawing.look import DARK, LIGHT, LOOKS, PLAIN
from localmla.tui.screens.main.screen import MainScreen
from localmla.tui.session import Session, model_preference
from localmla.tui.terminal import printable

FindServer = Callable[[], Awaitable[Backend | None]]

_MAX_LINE_CHARACTERS = 4096  # of a paste into a box of one line, which is the longest path
_COMMANDS = {
    "New chat": ("new_chat", "Ctrl+N"),
    "Chats": ("chats", "Open, search, rename or delete · Ctrl+O"),
    "Switch model": ("models", "Ctrl+L"),
    "System prompt": ("system_prompt", "Ctrl+S"),
    "Attach files": ("attach", "A file, a folder or a pattern · Ctrl+F"),
    "Knobs": ("knobs", "Temperature, penalties, seed, length and thinking · F2"),
    "Figures": ("figures", "Speed, memory and the expert map · F3"),
    "Token probabilities": ("tokens", "Ctrl+T"),
    "Help": ("help", "F1"),
}
_COMMANDS_OF_A_CHAT = {
    "Regenerate": ("regenerate", "The old reply stays, as a branch · Ctrl+R"),
    "Continue the last reply": ("continue", "The model goes on from its last word"),
    "Copy the last reply": ("copy_reply", "Ctrl+G"),
    "Export as Markdown": ("export('.md')", "The branch in view"),
    "Export as JSON": ("export('.json')", "Every branch"),
}


class ChatApp(App[None]):
    TITLE = "localmla"
    CSS_PATH = "app.tcss"
    ALLOW_SELECT = False  # the terminal does that, with Shift
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+q", "quit", "Quit", priority=True),
        Binding("ctrl+p", "command_palette", "Menu", show=False, priority=True),
    ]

    def __init__(
        self,
        session: Session,
        model: str | None = None,
        find_server: FindServer | None = None,
        agreed_to_download: bool = False,
    ) -> None:
        # With the terminal's own colours, Textual sends none at all in place of greys.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.session, self._model, self._find_server = session, model, find_server
        self._local_backend: Backend | None = None  # put aside for a server that was found
        self.main = MainScreen(session, agreed_to_download)
        self.animation_level = "none"
        for look in LOOKS.values():
            self.register_theme(look.theme())
        wanted = LIGHT if session.history.preference("theme") == LIGHT.name else DARK
        self.theme = (PLAIN if self.no_color else wanted).name

    def get_default_screen(self) -> Screen[None]:
        return self.main

    def on_ready(self) -> None:
        if not self.is_headless:  # or `kill` would leave the terminal in a mess
            on_termination(lambda: self.call_later(self.action_quit))
            # Textual's own exit could wait for ever to write to a terminal that has gone.
            before_hang_up(self.main.save)
        self.main.call_after_refresh(self._begin)  # or a dialog could open over an empty screen

    async def on_event(self, event: events.Event) -> None:
        """Guards every box of one line, the menu's too. Each draws all its text at every key."""
        if isinstance(event, events.Paste) and isinstance(self.focused, Input):
            event.text = printable("".join(event.text.splitlines()[:1]))
            if len(event.text) > _MAX_LINE_CHARACTERS:
                self.notify("That paste is too long for this box.")
                return
        await super().on_event(event)

    async def on_unmount(self) -> None:
        await self.session.backend.close()

    async def action_quit(self) -> None:
        await self.main.replies.stop()
        self.exit()

    @work
    async def _begin(self) -> None:
        session = self.session
        if self._find_server and (server := await self._find_server()):
            question = f"localmla is serving at {server.url}. Share its model?"
            if await self.main.confirm("A server is running", question, "Use it", "Load my own"):
                self._local_backend, session.backend = session.backend, server
            else:
                await server.close()
        await self._load_first_model()

    @on(MainScreen.ServerLost)
    @work
    async def _offer_own_model(self) -> None:
        local, self._local_backend = self._local_backend, None  # so that it is asked once at a time
        if local is None:
            return
        question = f"localmla no longer answers at {self.session.backend.url}. Load your own model?"
        if await self.main.confirm("The server has stopped", question, "Load my own"):
            await self.main.replies.stop()
            await self.session.use(local)
            self.main.complain()
            await self._load_first_model()
        else:
            self._local_backend = local

    async def _load_first_model(self) -> None:
        try:
            name = self._model or await self._usual_model()
        except LocalmlaError as error:
            self.main.fail(error)
            return
        if name:
            self.main.load(name)
        else:
            self.main.action_models()

    async def _usual_model(self) -> str | None:
        """The chat's own, the one that a server has loaded, the last used, or the only one."""
        session = self.session
        offers = await session.backend.offers()
        ready = [offer for offer in offers if not (offer.download_bytes or offer.holder)]
        wishes = [
            *(message.model for message in session.chat.branch()[-1:]),
            *(offer.name for offer in ready if offer.recommended),
            session.history.preference(model_preference(session.backend)),
            *(offer.name for offer in ready if len(ready) == 1),
        ]
        for name in filter(None, wishes):
            if await session.backend.has(name):
                return name
        return None

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        if screen is self.main:
            commands = _COMMANDS | (_COMMANDS_OF_A_CHAT if self.session.chat.messages else {})
            for title, (action, about) in commands.items():
                yield SystemCommand(title, about, functools.partial(screen.run_action, action))
        if self.session.profile:
            knobs = self.main.sidebar.knobs
            for name, values in PRESETS.items():
                about = f"Temperature {values['temperature']}"
                yield SystemCommand(
                    f"Preset: {name}", about, functools.partial(knobs.action_preset, name)
                )
            yield SystemCommand("Reset the knobs", "To the model's defaults", knobs.action_reset)
        if not self.no_color:
            other = LIGHT if self.theme == DARK.name else DARK
            switch = functools.partial(self._set_theme, other.name)
            yield SystemCommand(f"{other.name.title()} theme", "It is remembered", switch)
        yield SystemCommand("Quit", "Ctrl+Q", self.action_quit)

    def _set_theme(self, name: str) -> None:
        self.theme = name
        with self.session.storing():
            self.session.history.prefer("theme", name)
