"""The colours of each theme, for Textual's widgets and for the lines that we draw ourselves."""

from typing import NamedTuple

from textual.theme import Theme


class Look(NamedTuple):
    name: str
    background: str
    surface: str  # of panels and code
    line: str
    text: str
    muted: str
    primary: str
    vram: str
    ram: str
    error: str
    doubts: tuple[str, ...]  # a token's style, from sure to unlikely
    syntax: str  # a style of Pygments

    def theme(self) -> Theme:
        return Theme(
            name=self.name,
            dark=self.name != "light",
            primary=self.primary,
            secondary=self.primary,
            accent=self.primary,
            success=self.vram,
            warning=self.ram,
            error=self.error,
            foreground=self.text,
            background=self.background,
            surface=self.surface,
            panel=self.line,
            variables={
                "text-muted": self.muted,
                "footer-background": self.surface,
                "block-cursor-foreground": self.background,
                "scrollbar": self.muted,
                "scrollbar-background": self.surface,
            },
        )


DARK = Look(
    name="dark",
    background="#14161c",
    surface="#1d2029",
    line="#343949",
    text="#d9dce6",
    muted="#8a90a5",
    primary="#82aaff",
    vram="#4fd6a8",
    ram="#ffb454",
    error="#ff7a85",
    doubts=("none", "on #1f4539", "on #57501f", "on #75421c", "on #84252f"),
    syntax="github-dark",
)
LIGHT = Look(
    name="light",
    background="#fcfcfa",
    surface="#efefea",
    line="#d0d1ca",
    text="#23262e",
    muted="#666b78",
    primary="#2857c5",
    vram="#087f5b",
    ram="#b85c00",
    error="#c22836",
    doubts=("none", "on #d3f0df", "on #f7eeae", "on #ffd0a1", "on #ffb0b5"),
    syntax="default",
)
# For NO_COLOR. Its colours never reach the terminal, so whatever they would tell is told otherwise.
PLAIN = DARK._replace(
    name="plain", doubts=("none", "italic", "underline", "bold underline", "bold underline strike")
)
LOOKS = {look.name: look for look in (DARK, LIGHT, PLAIN)}
