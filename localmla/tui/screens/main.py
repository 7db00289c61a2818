"""The main screen. It passes keys on to the session, and draws the session at a steady rate."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Label
from textual.worker import Worker, WorkerCancelled

from localmla.errors import InputError, LocalmlaError
from localmla.tui.autosave import Autosave
from localmla.tui.backends.backend import NoAnswerError, Profile
from localmla.tui.chats.attachments import MAX_FILES, read_attachment, typed_path
from localmla.tui.chats.chat import Chat, Draft
from localmla.tui.chats.drafts import Drafts
from localmla.tui.drawing.lines import literal
from localmla.tui.screens.chats import Chats, export_prompt
from localmla.tui.screens.dialogs import Confirm, Paths, Prompt, SystemPrompt
from localmla.tui.screens.help import Help
from localmla.tui.screens.models import Models
from localmla.tui.session import DELETED_ELSEWHERE, Questions, Session, Turn
from localmla.tui.terminal import printable
from localmla.tui.widgets.bars import TitleBar, TokenBar
from localmla.tui.widgets.composer import Composer
from localmla.tui.widgets.figures import StatusLine
from localmla.tui.widgets.knobs import KnobPanel
from localmla.tui.widgets.sidebar import Sidebar
from localmla.tui.widgets.transcript import Transcript

# On two cores, whatever the window takes is taken from the model twice over.
_FRAME_S = 0.1
_PULSE_S = 0.5  # between readings of the figures
_RECALLED = 200
_TYPED_COMMANDS = {  # that people bring from other chat programs
    **dict.fromkeys(("/help", "/?"), "help"),
    **dict.fromkeys(("/bye", "/exit", "/quit"), "app.quit"),
    "/clear": "new_chat",
}


class MainScreen(Screen[None]):
    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop"),
        Binding("escape", "back", "Back", show=False),
        Binding("f1", "help", "Help"),
        # Keys that move the focus go first, or the next one could still reach the composer.
        Binding("tab", "app.focus_next", "Next", show=False, priority=True),
        Binding("shift+tab", "app.focus_previous", "Previous", show=False, priority=True),
        Binding("f2", "knobs", "Knobs", priority=True),
        Binding("f3", "figures", "Figures"),
        Binding("ctrl+n", "new_chat", "New", show=False),
        Binding("ctrl+o", "chats", "Chats", show=False),
        Binding("ctrl+l", "models", "Model", show=False),
        Binding("ctrl+r", "regenerate", "Regenerate", show=False),
        Binding("ctrl+g", "copy_reply", "Copy", show=False),
        Binding("ctrl+t", "tokens", "Tokens", show=False),
        Binding("ctrl+s", "system_prompt", "System prompt", show=False),
        Binding("ctrl+f", "attach", "Attach", show=False),
        Binding("pageup", "page(-1)", "Page up", show=False, priority=True),
        Binding("pagedown", "page(1)", "Page down", show=False, priority=True),
        Binding("ctrl+end", "follow", "End", show=False),
    ]

    class ServerLost(Message):
        pass

    def __init__(self, session: Session, agreed_to_download: bool) -> None:
        super().__init__()
        self.session, session.warn = session, self.complain
        self.transcript, self.sidebar = Transcript(), Sidebar(session)
        self._drafts, self._autosave = Drafts(session.history), Autosave(self._keep_draft)
        self.composer = Composer(self._earlier_questions, self._autosave.soon)
        self._title_bar, self._status = TitleBar(session), StatusLine(session)
        self._token_bar, self._problem = TokenBar(), Label(id="problem")
        self._questions = Questions(self._may_download, self._may_skip_oldest)
        self._agreed_to_download = agreed_to_download
        self._profile: Profile | None = None  # that the panels are laid out for
        self._writer: Worker[None] | None = None
        self._reader: Worker[None] | None = None

    def compose(self) -> ComposeResult:
        yield self._title_bar
        with Horizontal():
            with Vertical():
                yield from (self.transcript, self._token_bar, self._problem, self.composer)
            yield self.sidebar
        yield self._status
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._clocks = [
            self.set_interval(_FRAME_S, self._frame, pause=True),
            self.set_interval(_PULSE_S, self._pulse, pause=True),
        ]
        self.sidebar.fit(self.app.size)
        self.sidebar.knobs.model_changed()
        with self.session.storing():
            self.composer.give_back(self._drafts.inherit())
        self._show()

    def on_unmount(self) -> None:
        self.save()
        self._drafts.close()

    def save(self) -> None:
        """What would have been saved within a moment."""
        self._autosave.now()
        if self.session.turn:
            self.session.autosave.now()

    def on_resize(self, event: events.Resize) -> None:
        self.sidebar.fit(event.size)

    def on_screen_resume(self) -> None:
        self._show()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Esc leaves the knobs, which one turns in mid-reply, before it stops that reply."""
        return action != "stop" or not (self.session.turn is None or self.sidebar.knobs.has_focus)

    def complain(self, text: str = "") -> None:
        self._problem.update(literal(text))
        self._problem.display = bool(text)

    def fail(self, error: LocalmlaError) -> None:
        self.complain(str(error))
        if isinstance(error, NoAnswerError):
            self.post_message(self.ServerLost())

    # Drawing

    def _show(self) -> None:
        """After any change but those that the clocks follow. They rest while nothing happens."""
        session = self.session
        if session.chat.is_deleted and not session.turn:
            self.composer.forget(chat_is_open=True)
            session.open(Chat())
            self.complain(DELETED_ELSEWHERE)
        if (edited := self.composer.edited) and edited.id not in session.chat.messages:
            self.composer.end_edit()
        self.transcript.show(session.chat, session.turn.reply if session.turn else None)
        self._title_bar.redraw()
        self._show_figures()
        for clock in self._clocks:
            if session.turn or session.is_loading:
                clock.resume()
            else:
                clock.pause()
        self.refresh_bindings()

    def _show_afresh(self) -> None:
        """The chat's end, without the error or the chosen token of what came before."""
        self.complain()
        self._token_bar.show(None)
        self.transcript.view.top = None
        self._show()

    def _frame(self) -> None:
        self.transcript.redraw()
        if self.session.meter.first_token_s is None or self.session.is_loading:
            self._status.redraw()

    def _pulse(self) -> None:
        self._title_bar.redraw()
        self._show_figures()
        if self._reader is None or self._reader.is_finished:
            self._reader = self._read()

    @work(group="read")
    async def _read(self) -> None:
        await self.session.read()
        self._show_figures()
        self.sidebar.experts.show(self.session.readings.experts)

    def _show_figures(self) -> None:
        if self._profile is not self.session.profile:
            self._profile = self.session.profile
            self.sidebar.experts.show(None)
            self.sidebar.knobs.model_changed()
        self._status.redraw()
        self.sidebar.figures.redraw()
        while self.session.activity.notices:
            self.notify(printable(self.session.activity.notices.pop(0)), markup=False, timeout=10)

    # The model

    @work(exclusive=True, group="load")
    async def load(self, name: str) -> None:
        await self.stop_writing()
        self.complain()
        self.call_later(self._show)  # once the session has begun
        try:
            await self.session.load(name, self._questions)
        except LocalmlaError as error:
            self.fail(error)
        self._show()
        self._read()

    @work(exclusive=True, group="models")
    async def action_models(self) -> None:
        session = self.session
        try:
            if not (offers := await session.backend.offers()):
                raise InputError(f"{session.backend.url} has no models. Install one there.")
        except LocalmlaError as error:
            self.fail(error)
            return
        name = await self.app.push_screen_wait(Models(offers, session.model))
        if name and name != (session.coming or (session.backend.is_loaded and session.model)):
            self.load(name)

    async def _may_download(self, cost: str) -> bool:
        return self._agreed_to_download or await self.confirm("A large download", cost, "Download")

    async def _may_skip_oldest(self, problem: str) -> bool:
        offer = (
            "Go on without the oldest turns? They stay in the chat, but the model won't see them."
        )
        return await self.confirm("The context is full", f"{problem}\n\n{offer}", "Go on")

    async def confirm(self, title: str, question: str, yes: str, no: str = "Cancel") -> bool:
        dialog = Confirm(title, question, yes, no, over=self.composer)
        try:
            return bool(await self.app.push_screen_wait(dialog))
        finally:
            dialog.dismiss()  # if whatever asked has been cancelled

    # Replies

    @on(Composer.Submitted)
    async def _send(self, submitted: Composer.Submitted) -> None:
        text = submitted.text
        draft = Draft(text.strip("\n") if text.strip() else "", self.composer.attachments)

        def begin() -> Turn:
            turn = self.session.ask(draft, self.composer.edited)
            self.composer.take(text)
            return turn

        if action := _TYPED_COMMANDS.get(text.strip()):
            self.composer.take(text)
            self.composer.give_back(draft._replace(text=""))  # its files are yet to be sent
            await self.run_action(action)
        elif any(draft):
            self._start(begin)

    def _start(self, begin: Callable[[], Turn]) -> None:
        if not self.session.model:
            self.action_models()
        elif self._writer and not self._writer.is_finished:
            self.notify("A reply is being written. Esc stops it.", timeout=2)
        else:
            self._writer = self._write(begin)

    @work(group="write")
    async def _write(self, begin: Callable[[], Turn]) -> None:
        session = self.session
        chat, edited, turn = session.chat, self.composer.edited, begin()
        self._show_afresh()
        try:
            await session.write(turn, self._questions)
        except LocalmlaError as error:
            self.fail(error)
        finally:
            if (question := turn.question) and question.id not in session.chat.messages:
                if edited and not chat.is_deleted:
                    self.composer.begin_edit(edited, question.draft)
                else:
                    self.composer.give_back(question.draft)
                self._autosave.now()
            if not chat.messages:
                self.run_worker(session.forget_prefixes(chat.id))
            self._show()
            self._read()
        if turn.reply.ending == "context":
            self.complain("The context is full. Send a message to go on without the oldest turns.")

    async def stop_writing(self) -> None:
        if (writer := self._writer) and not writer.is_finished:
            writer.cancel()
            with contextlib.suppress(WorkerCancelled):
                await asyncio.shield(writer.wait())

    async def action_stop(self) -> None:
        await self.stop_writing()

    def action_back(self) -> None:
        if self.composer.edited and self.composer.has_focus and not self._problem.display:
            self.composer.end_edit()
        self.complain()
        self.composer.focus()

    async def action_regenerate(self) -> None:
        if branch := self.session.chat.branch():
            await self._change(Transcript.Wanted("regenerate", branch[-1]))

    @on(Transcript.Wanted)
    async def _change(self, wanted: Transcript.Wanted) -> None:
        session, target = self.session, wanted.target
        await self.stop_writing()
        if target.id not in session.chat.messages:
            return
        if wanted.deed == "edit":
            self.composer.begin_edit(target, target.draft)
        elif wanted.deed == "regenerate":
            self._start(lambda: session.ask_again(target))
        else:
            session.chat.switch(target, wanted.step)
            session.open(session.chat)
            session.save()
            self._show()
            self.transcript.action_choose(0)

    # The draft

    def _keep_draft(self) -> None:
        with self.session.storing():
            self._drafts.keep(*self.composer.unsent_parts)

    def _earlier_questions(self) -> list[str]:
        with self.session.storing():
            return self.session.history.questions(_RECALLED)
        return []

    def action_attach(self) -> None:
        def attach(text: str) -> None:
            if len(self.composer.attachments) >= MAX_FILES:
                raise InputError(f"A message takes {MAX_FILES} files at most. Send these first.")
            self.composer.attach((*self.composer.attachments, read_attachment(typed_path(text))))

        hint = "The path of a text file. Tab completes a name."
        self.app.push_screen(Prompt("Attach a file", hint, attach, suggester=Paths()))

    def action_system_prompt(self) -> None:
        def keep(text: str | None) -> None:
            if text is not None:
                self.session.set_system(text)
                self._title_bar.redraw()

        self.app.push_screen(SystemPrompt(self.session.chat.system), keep)

    # Chats

    async def _open(self, chat: Chat | None) -> None:
        if chat and chat is not self.session.chat:
            await self.stop_writing()
            self.session.open(chat)
            self._show_afresh()
            self.composer.focus()

    async def action_new_chat(self) -> None:
        await self._open(Chat())

    def action_chats(self) -> None:
        self.app.push_screen(Chats(self.session, self._delete), self._open)

    async def _delete(self, key: str) -> None:
        self.composer.forget(chat_is_open=key == self.session.chat.id)
        self._autosave.now()  # the stored draft may still be a message that has since been sent
        await self.session.delete(key)

    def action_export(self, suffix: str) -> None:
        self.app.push_screen(export_prompt(self.session.chat, suffix))

    def action_copy_reply(self) -> None:
        branch = self.session.chat.branch()
        self.transcript.copy(branch[-1].content if branch else None, "the reply")

    # The view

    def action_page(self, step: int) -> None:
        self.transcript.scroll_lines(step * max(1, self.transcript.size.height - 2))

    def action_follow(self) -> None:
        self.transcript.view.top = None
        self.transcript.redraw()

    def action_tokens(self) -> None:
        shown = self.session.wants_scores = self._token_bar.display = not self.session.wants_scores
        self.transcript.show_tokens(shown)
        if shown and (branch := self.session.chat.branch()) and not branch[-1].scores:
            self.notify("This reply came without chances. Ctrl+R asks for one that has them.")

    @on(Transcript.TokenPicked)
    def _show_alternatives(self, picked: Transcript.TokenPicked) -> None:
        self._token_bar.show(picked.score)

    def action_knobs(self) -> None:
        """Opens them, goes to them, or closes them."""
        knobs = self.sidebar.knobs
        leaving = self.focused is knobs
        if leaving or not self.sidebar.has_class("-knobs"):
            self.sidebar.toggle("knobs")
        self.set_focus(self.composer if leaving else knobs)

    @on(KnobPanel.TypingWanted)
    def _type_value(self, wanted: KnobPanel.TypingWanted) -> None:
        knob, panel = wanted.knob, self.sidebar.knobs
        hint, value = f"{knob.about}. Empty is the default.", panel.value_of(knob)
        shown = "" if value is None else str(value)
        self.app.push_screen(
            Prompt(knob.label, hint, lambda t: panel.set(knob, knob.parse(t)), shown)
        )

    def action_figures(self) -> None:
        self.sidebar.toggle("figures")
        if self.sidebar.knobs.has_focus and not self.sidebar.has_class("-knobs"):
            self.composer.focus()

    def action_help(self) -> None:
        self.app.push_screen(Help())
