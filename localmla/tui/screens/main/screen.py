"""The main screen's keys, which it passes on to the session."""

from typing import ClassVar

from textual import on, work
from textual.binding import Binding, BindingType

from localmla.errors import InputError, LocalmlaError
from localmla.files import in_short
from localmla.tui.chats.attachments import MAX_FILES
from localmla.tui.chats.chat import Chat
from localmla.tui.chats.gathering import Gathered
from localmla.tui.screens.attach import Attach
from localmla.tui.screens.chats import Chats, Chosen, export_prompt
from localmla.tui.screens.dialogs import Prompt, SystemPrompt
from localmla.tui.screens.help import Help
from localmla.tui.screens.main.replies import Replies
from localmla.tui.screens.main.view import ChatView
from localmla.tui.screens.models import Models
from localmla.tui.session import Session
from localmla.tui.terminal import printable
from localmla.tui.widgets.composer import Composer
from localmla.tui.widgets.knobs import KnobPanel
from localmla.tui.widgets.transcript import Transcript


class MainScreen(ChatView):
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

    def __init__(self, session: Session, agreed_to_download: bool) -> None:
        super().__init__(session, agreed_to_download)
        self.replies = Replies(self, self.action_models)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Esc leaves the knobs, which one turns in mid-reply, before it stops that reply."""
        return action != "stop" or not (self.session.turn is None or self.sidebar.knobs.has_focus)

    # The model

    @work(exclusive=True, group="load")
    async def load(self, name: str) -> None:
        await self.replies.stop()
        self.complain()
        self.call_later(self.show)  # once the session has begun
        try:
            await self.session.load(name, self.questions)
        except LocalmlaError as error:
            self.fail(error)
        self.show()
        self.read()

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

    # Messages

    @on(Composer.Submitted)
    async def _send(self, submitted: Composer.Submitted) -> None:
        await self.replies.send(submitted.text)

    @on(Transcript.Wanted)
    async def _change(self, wanted: Transcript.Wanted) -> None:
        await self.replies.change(wanted)

    async def action_stop(self) -> None:
        await self.replies.stop()

    def action_back(self) -> None:
        if self.composer.edited and self.composer.has_focus and not self._problem.display:
            self.composer.end_edit()
        self.complain()
        self.transcript.unmark()
        self.composer.focus()

    async def action_regenerate(self) -> None:
        if branch := self.session.chat.branch():
            await self._change(Transcript.Wanted("regenerate", branch[-1]))

    async def action_continue(self) -> None:
        if branch := self.session.chat.branch():
            await self._change(Transcript.Wanted("continue", branch[-1]))

    def action_attach(self) -> None:
        def attach(gathered: Gathered) -> None:
            files = tuple(dict.fromkeys([*self.composer.attachments, *gathered.attachments]))
            if len(files) > MAX_FILES:
                raise InputError(f"A message takes {MAX_FILES} files at most. Send these first.")
            self.composer.attach(files)
            if gathered.left_out:
                names = printable(in_short(gathered.left_out))
                self.complain(f"Left out, as no text that can be sent: {names}.", is_hint=True)

        self.app.push_screen(Attach(attach))

    def action_system_prompt(self) -> None:
        def keep(text: str | None) -> None:
            if text is not None:
                self.session.set_system(text)
                self._title_bar.redraw()

        self.app.push_screen(SystemPrompt(self.session.chat.system), keep)

    # Chats

    async def _open(self, chosen: Chosen | None) -> None:
        if chosen is None:
            return
        chat, found = chosen.chat, chosen.chat.messages.get(chosen.message)
        is_elsewhere = found is not None and found not in chat.branch()
        if chat is not self.session.chat or is_elsewhere:
            await self.replies.stop()
            if found and is_elsewhere:
                chat.go_below(found.id)
            self.session.open(chat)
            self.show_afresh()
            self.composer.focus()
        if found:
            self.transcript.show_found(found.id, chosen.words)

    async def action_new_chat(self) -> None:
        await self._open(Chosen(Chat()))

    def action_chats(self) -> None:
        self.app.push_screen(Chats(self.session, self._delete), self._open)

    async def _delete(self, key: str) -> None:
        self.composer.forget(with_edit=key == self.session.chat.id)
        self.autosave.now()  # the stored draft may still be a message that has since been sent
        await self.session.delete(key)

    def action_export(self, suffix: str) -> None:
        self.app.push_screen(export_prompt(self.session.chat, suffix))

    def action_copy_reply(self) -> None:
        reply = self.session.chat.last_reply(self.session.chat.leaf)
        self.transcript.copy(reply.content if reply else None, "the reply")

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
