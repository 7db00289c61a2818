"""Small questions."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from textual import events, on
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.suggester import Suggester
from textual.widgets import Button, Input, Label

from localmla.errors import LocalmlaError
from localmla.tui.drawing.lines import literal
from localmla.tui.terminal import printable
from localmla.tui.widgets.composer import Editor

_Answer = TypeVar("_Answer")


class Dialog(ModalScreen[_Answer], Generic[_Answer]):
    """A box with a title, and its keys along the bottom. Esc gives None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close")]

    def __init__(self, title: str, keys: str) -> None:
        super().__init__()
        self._box = Vertical(id="box")
        self._box.border_title, self._box.border_subtitle = title, keys

    def compose(self) -> ComposeResult:
        with self._box:
            yield from self.contents()

    def contents(self) -> ComposeResult:
        raise NotImplementedError

    def dismiss(self, result: _Answer | None = None) -> AwaitComplete:
        """A second key may have been on its way, and must not close the screen below."""
        return super().dismiss(result) if self.app.screen is self else AwaitComplete.nothing()


class Confirm(Dialog[bool]):
    """It may open in the middle of a sentence. So no letter answers it, nor Enter alone."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+y", "dismiss(True)", "Yes"),
        Binding("left,right", "app.focus_next", "The other"),
    ]

    def __init__(
        self, title: str, question: str, yes: str, no: str = "Cancel", over: Editor | None = None
    ) -> None:
        super().__init__(title, "^y yes · esc no · or tab, then enter")
        self._question, self._yes, self._no, self._over = question, yes, no, over

    def on_key(self, event: events.Key) -> None:
        """The sentence goes on, below."""
        if self._over is not None and event.is_printable and event.character:
            self._over.insert(event.character)
        elif self._over is not None and event.key == "backspace" and self._over.text:
            self._over.action_delete_left()

    def contents(self) -> ComposeResult:
        yield Label(literal(self._question))
        with Horizontal():
            yield Button(self._yes, id="yes", compact=True)
            yield Button(self._no, compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Prompt(Dialog[None]):
    """Asks for a line, and stays open for as long as `take` refuses it."""

    def __init__(
        self,
        title: str,
        hint: str,
        take: Callable[[str], object],
        value: str = "",
        suggester: Suggester | None = None,
    ) -> None:
        super().__init__(title, "enter OK · esc cancel")
        self._take = take
        self._input = Input(printable(value), suggester=suggester, compact=True)
        self._hint = Label(literal(hint), classes="hint")

    def contents(self) -> ComposeResult:
        yield from (self._input, self._hint)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.app.screen is not self:
            return
        try:
            self._take(event.value)
        except LocalmlaError as error:
            self._hint.update(literal(str(error)))
            self._hint.add_class("-error")
        else:
            self.dismiss()


class SystemPrompt(Dialog[str]):
    def __init__(self, text: str) -> None:
        super().__init__("System prompt", "enter save · ^j new line · esc cancel")
        self._editor = Editor(placeholder="How the model is to behave in this chat")
        self._text = text

    def contents(self) -> ComposeResult:
        yield self._editor

    def on_mount(self) -> None:
        self._editor.put(self._text)

    @on(Editor.Submitted)
    def _save(self) -> None:
        self.dismiss(self._editor.text.strip())
