"""A slider for each knob, and the presets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from localmla.tui.chats.knobs import KNOBS, PRESETS, Knob, with_preset
from localmla.tui.drawing.lines import link
from localmla.tui.session import Session
from localmla.tui.widgets.lines import Lines

_LABEL, _VALUE = 13, 9  # cells on either side of a slider


class KnobPanel(Lines, can_focus=True):
    BORDER_TITLE = "Knobs"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Previous", show=False),
        Binding("down,j", "move(1)", "Next", show=False),
        Binding("left,h", "turn(-1)", "Lower", show=False),
        Binding("right,l", "turn(1)", "Adjust", key_display="←→"),
        Binding("enter", "type", "Type"),
        Binding("backspace,delete", "unset", "Default", show=False),
        Binding("0", "reset", "Reset", show=False),
        *(
            Binding(str(n), f"preset({name!r})", name, show=False)
            for n, name in enumerate(PRESETS, 1)
        ),
    ]

    @dataclass
    class TypingWanted(Message):
        knob: Knob

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._row = 0

    @property
    def _knobs(self) -> list[Knob]:
        profile = self._session.profile
        return [knob for knob in KNOBS.values() if profile and knob.name in profile.knobs]

    def model_changed(self) -> None:
        self._row = 0
        self.styles.height = (len(self._knobs) or len(KNOBS) - 1) + 3 + self.gutter.height
        self.border_subtitle = "from the next reply on" if self._session.backend.url else None
        self.redraw()

    def value_of(self, knob: Knob) -> float | None:
        profile = self._session.profile
        return self._session.chosen.get(knob.name, profile and profile.defaults.get(knob.name))

    def set(self, knob: Knob, value: float | None) -> None:
        others = {name: old for name, old in self._session.chosen.items() if name != knob.name}
        self._session.choose(others if value is None else {**others, knob.name: value})
        self.redraw()

    def draw(self, width: int, height: int) -> Iterator[Text]:
        look, knobs = self.look, self._knobs
        if not knobs:
            yield Text("They come with the model.", look.muted)
            return
        for row, knob in enumerate(knobs):
            label = Text(knob.label, "reverse" if self.has_focus and row == self._row else "")
            style = f"bold {look.primary}" if knob.name in self._session.chosen else look.muted
            shown = knob.show(self.value_of(knob))
            shown = shown if len(shown) < _VALUE else shown[: _VALUE - 2] + "…"
            slider = self._slider(knob, width - _LABEL - _VALUE, style)
            yield Text.assemble(
                label, " " * (_LABEL - len(label)), slider, (f"{shown:>{_VALUE}}", style)
            )
        yield Text(knobs[self._row].about if self.has_focus else " ", f"italic {look.muted}")
        buttons = [
            link(f"{n} {name}", look.text, "preset", name) for n, name in enumerate(PRESETS, 1)
        ]
        yield Text("  ").join(buttons)
        yield link("0 Reset to the model's defaults", look.text, "reset")

    def _slider(self, knob: Knob, width: int, style: str) -> Text:
        if (value := self.value_of(knob)) is None:
            return Text("─" * width, self.look.line)
        passed = max(0, sum(stop <= value for stop in knob.stops) - 1)
        at = round(passed / (len(knob.stops) - 1) * (width - 1))
        return Text.assemble(("━" * at + "●", style), ("─" * (width - at - 1), self.look.line))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self._knobs)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if (at := event.get_content_offset(self)) is None:
            return
        match event.style.meta.get("action"):
            case ["preset", name]:
                self.action_preset(name)
            case ["reset"]:
                self.action_reset()
            case _ if at.y < len(self._knobs):
                self._row = at.y
                if at.x >= self.size.width - _VALUE:
                    self.action_type()
                elif at.x >= _LABEL:
                    self.capture_mouse()
                    self._slide(at.x)
                self.redraw()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._slide(event.get_content_offset_capture(self).x)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def _slide(self, x: int) -> None:
        knob, share = self._knobs[self._row], (x - _LABEL) / (self.size.width - _LABEL - _VALUE - 1)
        self.set(knob, knob.stops[round(max(0, min(share, 1)) * (len(knob.stops) - 1))])

    def action_move(self, step: int) -> None:
        self._row = (self._row + step) % len(self._knobs)
        self.redraw()

    def action_turn(self, step: int) -> None:
        knob = self._knobs[self._row]
        self.set(knob, knob.stepped(self.value_of(knob), step))

    def action_type(self) -> None:
        self.post_message(self.TypingWanted(self._knobs[self._row]))

    def action_unset(self) -> None:
        self.set(self._knobs[self._row], None)

    def action_preset(self, name: str) -> None:
        wanted, known = with_preset(self._session.chosen, name), {k.name for k in self._knobs}
        self._session.choose({knob: value for knob, value in wanted.items() if knob in known})
        self.redraw()

    def action_reset(self) -> None:
        self._session.choose({})
        self.redraw()
