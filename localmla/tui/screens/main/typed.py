"""Messages that are commands in other chat programs, above all Ollama's. The model gets none."""

_ACTIONS = {
    **dict.fromkeys(("/help", "/?"), "help"),
    **{f"{h} {topic}": "help" for h in ("/help", "/?") for topic in ("set", "show", "shortcuts")},
    **dict.fromkeys(("/bye", "/exit", "/quit"), "app.quit"),
    "/clear": "new_chat",
}
_KNOBS = "F2 has the knobs: temperature, penalties, seed, length and thinking."
_HINTS = {  # by the first words; the longest start counts
    "/set": f"{_KNOBS} Ctrl+S has the system prompt.",
    "/set parameter": _KNOBS,
    "/set parameter num_ctx": "The context is chosen at the start: localmla chat --context 32k.",
    "/set system": "Ctrl+S sets this chat's system prompt.",
    **dict.fromkeys(("/set think", "/set nothink"), "Thinking and its effort are knobs, at F2."),
    **dict.fromkeys(("/set verbose", "/set quiet"), "F3 shows and hides the figures."),
    "/set format": "For JSON that follows a schema, use the port or Python.",
    "/show": "F2 shows the knobs, and `localmla show MODEL` in a shell the rest.",
    "/show system": "Ctrl+S shows this chat's system prompt.",
    **dict.fromkeys(("/load", "/list", "/model"), "Ctrl+L lists the models, and loads another."),
    "/save": "Every chat is saved as you go. Ctrl+O opens, renames and exports them.",
}
_QUOTES = '"""'


def action_for(text: str) -> str | None:
    return _ACTIONS.get(text.strip())


def hint_for(text: str) -> str | None:
    """A space in front keeps any text a message."""
    words = text.lower().split(maxsplit=3)[:3] if text.startswith("/") else []
    starts = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    hint = next((_HINTS[start] for start in starts if start in _HINTS), None)
    if text.startswith(_QUOTES) and text.count(_QUOTES) == 1 and "\n" not in text.strip():
        hint = "Ctrl+J starts a new line, and a paste may have many."
    return hint and f"{hint}\nNothing was sent. To send it all the same, put a space in front."
