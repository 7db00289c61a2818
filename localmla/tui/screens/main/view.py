"""The main screen's parts. It draws the session at a steady rate, and puts its questions."""

from textual import events, work
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Label
from textual.worker import Worker

from localmla.errors import LocalmlaError
from localmla.tui.autosave import Autosave
from localmla.tui.backends.backend import NoAnswerError, Profile
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.drafts import Drafts
from localmla.tui.drawing.lines import literal
from localmla.tui.screens.dialogs import Confirm
from localmla.tui.session import DELETED_ELSEWHERE, Questions, Session
from localmla.tui.terminal import printable
from localmla.tui.widgets.bars import TitleBar, TokenBar
from localmla.tui.widgets.composer import Composer
from localmla.tui.widgets.figures import StatusLine
from localmla.tui.widgets.sidebar import Sidebar
from localmla.tui.widgets.transcript import Transcript

# On two cores, whatever the window takes is taken from the model twice over.
_FRAME_S = 0.1
_PULSE_S = 0.5  # between readings of the figures
_RECALLED = 200


class ChatView(Screen[None]):
    AUTO_FOCUS = "Composer"

    class ServerLost(Message):
        pass

    def __init__(self, session: Session, agreed_to_download: bool) -> None:
        super().__init__()
        self.session, session.warn = session, self.complain
        self.transcript, self.sidebar = Transcript(), Sidebar(session)
        self._drafts, self.autosave = Drafts(session.history), Autosave(self._keep_draft)
        self.composer = Composer(self._earlier_questions, self.autosave.soon)
        self._title_bar, self._status = TitleBar(session), StatusLine(session)
        self._token_bar, self._problem = TokenBar(), Label(id="problem")
        self.questions = Questions(self._may_download, self._may_skip_oldest)
        self._agreed_to_download = agreed_to_download
        self._profile: Profile | None = None  # that the panels are laid out for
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
        self.show()

    def on_unmount(self) -> None:
        self.save()
        self._drafts.close()

    def save(self) -> None:
        """What would have been saved within a moment."""
        self.autosave.now()
        if self.session.turn:
            self.session.autosave.now()

    def on_resize(self, event: events.Resize) -> None:
        self.sidebar.fit(event.size)

    def on_screen_resume(self) -> None:
        self.show()

    def complain(self, text: str = "", is_hint: bool = False) -> None:
        self._problem.update(literal(text))
        self._problem.set_class(is_hint, "-hint")
        self._problem.display = bool(text)

    def fail(self, error: LocalmlaError) -> None:
        self.complain(str(error))
        if isinstance(error, NoAnswerError):
            self.post_message(self.ServerLost())

    # Drawing

    def show(self) -> None:
        """After any change but those that the clocks follow. They rest while nothing happens."""
        session = self.session
        if session.chat.is_deleted and not session.turn:
            self.composer.forget(with_edit=True)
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

    def show_afresh(self) -> None:
        """The chat's end, without the error, the marks or the chosen token of what came before."""
        self.complain()
        self._token_bar.show(None)
        self.transcript.view.top = None
        self.transcript.unmark()
        self.show()

    def _frame(self) -> None:
        self.transcript.redraw()
        if self.session.meter.first_token_s is None or self.session.is_loading:
            self._status.redraw()

    def _pulse(self) -> None:
        self._title_bar.redraw()
        self._show_figures()
        if self._reader is None or self._reader.is_finished:
            self._reader = self.read()

    @work(group="read")
    async def read(self) -> None:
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

    # Questions

    async def _may_download(self, cost: str) -> bool:
        return self._agreed_to_download or await self.confirm("A large download", cost, "Download")

    async def _may_skip_oldest(self, problem: str) -> bool:
        offer = (
            "Go on without the oldest turns? They stay in the chat, but the model won't see them."
        )
        return await self.confirm("The context is full", f"{problem}\n\n{offer}", "Go on")

    async def confirm(
        self, title: str, question: str, yes: str, no: str = "Cancel", is_asked_for: bool = False
    ) -> bool:
        """A question that the user has not asked for may open in the middle of a sentence."""
        dialog = Confirm(title, question, yes, no, over=None if is_asked_for else self.composer)
        try:
            return bool(await self.app.push_screen_wait(dialog))
        finally:
            dialog.dismiss()  # if whatever asked has been cancelled

    # The draft

    def _keep_draft(self) -> None:
        with self.session.storing():
            self._drafts.keep(*self.composer.unsent_parts)

    def _earlier_questions(self) -> list[str]:
        with self.session.storing():
            return self.session.history.questions(_RECALLED)
        return []
