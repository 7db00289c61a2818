"""`localmla chat` on a pseudo-terminal of 160 x 48, timed by the bytes that it draws.

python -m benchmarks.app [--model granite-moe-1b] [--only start|flood|paste|decode]
"""

import argparse
import bisect
import contextlib
import itertools
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from localmla.store.install import installed_folder
from localmla.tui.chats.chat import Chat, Draft, Message
from localmla.tui.chats.history import FILE_NAME, History
from tests.support.app_backend import tokens_of
from tests.support.cli import localmla
from tests.support.fake_server import Server, chunk
from tests.support.terminal import Terminal

TOKENS, TOKENS_PER_S, MARK_EVERY = 10_000, 1000, 20
ROUNDS, DECODED = 5, 256
PROMPT = "Write a long guide to sorting in Python, with headings, lists and code."
SENTENCE = "The router picks a **few** experts for each token, and `top_k` says how many. "
CODE = "def route(scores, k):\n    # the best few\n    return sorted(scores)[-k:]\n\n"
MIXED = (
    f"## Routing\n\n{SENTENCE * 4}\n\n- {SENTENCE}\n- {SENTENCE}\n\n```python\n{CODE * 2}```\n\n"
    "| Layer | Experts |\n|---|---|\n| one | many |\n| two | more |\n\n"
)
REPLIES = {  # how each starts, what it repeats, and the keys pressed before it
    "Mixed Markdown": ("", MIXED, ""),
    "One paragraph": ("", SENTENCE, ""),
    "One code block": ("```python\n", CODE, ""),
    "Coloured by chance": ("", MIXED, "\x14"),
}


def start(folder: Path, home: Path) -> None:
    chat = Chat()
    for n in range(500):
        role, text = ("assistant", MIXED * 2) if n % 2 else ("user", SENTENCE)
        chat.add(Message(role, f"{text}number{n}", ending="stop", parent=chat.leaf))
    with contextlib.closing(History(home / FILE_NAME)) as history:
        history.save(chat)
    cases = {"The window": ((), "Ask anything"), "A chat of 500 messages": (("-c",), "number499")}
    for name, (flags, words) in cases.items():
        times_s = []
        for _ in range(1 + ROUNDS):
            with Terminal(folder, "--device", "cpu", *flags) as terminal:
                times_s.append(terminal.wait_for(words) - terminal.start_s)
        print(f"| {name}, from the command | {_spread(times_s[1:])} |", flush=True)


def flood() -> None:
    """A numbered mark among the tokens tells when they were drawn. So does each key's letter."""
    for name, (opening, repeated, keys) in REPLIES.items():
        due_s: list[float] = []
        with (
            Server(_paced(opening, repeated, due_s)) as server,
            Terminal("--url", server.url) as app,
        ):
            app.wait_for("their-model")
            time.sleep(0.5)
            app.type(f"{keys}Go\r")
            pressed = {}
            while len(due_s) < TOKENS // MARK_EVERY:
                time.sleep(0.13)
                letter = chr(0x4E00 + len(pressed))
                pressed[letter] = time.perf_counter(), len(app.output)
                app.type(letter)
            app.wait_for(f"M{len(due_s) - 1}M")
            waits_s = [app.wait_for(key, since) - at_s for key, (at_s, since) in pressed.items()]
            lags_s = _lags(app.output, due_s)
        print(f"| {name} | lag {_spread(lags_s)} | keys {_spread(waits_s)} |", flush=True)


def _paced(opening: str, repeated: str, due_s: list[float]) -> Iterator[dict]:
    tokens = itertools.chain(tokens_of(opening), itertools.cycle(tokens_of(repeated)))
    start_s = time.perf_counter()
    for n, token in enumerate(tokens):
        time.sleep(max(0, (at_s := start_s + n / TOKENS_PER_S) - time.perf_counter()))
        if n >= MARK_EVERY * (len(due_s) + 1) and re.fullmatch(r" [a-z]+", token):
            token = f" M{len(due_s)}M"
            due_s.append(at_s)
        entry = {"token": token, "logprob": -(n % 7) / 3}
        piece = chunk(token)
        piece["choices"][0]["logprobs"] = {"content": [{**entry, "top_logprobs": [entry] * 5}]}
        yield piece
        if len(due_s) == TOKENS // MARK_EVERY:
            break
    yield chunk(finish_reason="stop")


def _lags(output: list[tuple[float, bytes]], due_s: list[float]) -> list[float]:
    """Until the screen has got as far as each mark, or further."""
    highest = (max(map(int, re.findall(rb"M(\d+)M", data)), default=-1) for _, data in output)
    reached = list(itertools.accumulate(highest, max))
    return [output[bisect.bisect_left(reached, n)][0] - at_s for n, at_s in enumerate(due_s)]


def paste(home: Path) -> None:
    """Keys after one pasted line of 199,000 characters."""
    for name, unit in {"Words": "lorem ipsum ", "Chinese": "漢字"}.items():
        with Server() as server, Terminal("--url", server.url) as app:
            app.wait_for("their-model")
            app.type(f"\x1b[200~{(unit * 199_000)[:198_997]}END\x1b[201~")
            app.wait_for("END")
            waits_s = []
            for letter in "αβγδεζηθικ":
                time.sleep(0.2)
                at_s, since = time.perf_counter(), len(app.output)
                app.type(letter)
                waits_s.append(app.wait_for(letter, since) - at_s)
        with contextlib.closing(History(home / FILE_NAME)) as history:
            for window in history.drafts():  # or the next window would inherit the line
                history.set_draft(window, Draft())
        print(f"| {name}, pasted as one line | keys {_spread(waits_s)} |", flush=True)


def decode(folder: Path, home: Path) -> None:
    """By turns, so that both meet the same weather. Both figures are the engine's own."""
    flags = ("--device", "cpu", "--threads", "2")
    alone, inside, shares = [], [], []
    with contextlib.closing(History(home / FILE_NAME)) as history:
        history.set_knobs(str(folder.resolve()), {"temperature": 0, "max_tokens": DECODED})
        for _ in range(ROUNDS):
            limits = ("--temperature", 0, "--max-tokens", DECODED)
            alone.append(
                localmla("run", folder, PROMPT, *flags, *limits, "--json").json()["decode_tps"]
            )
            with Terminal(folder, *flags) as app:
                app.wait_for(" experts")
                window = psutil.Process(app.process.pid)
                window.cpu_percent()
                app.type(f"{PROMPT}\r")
                app.wait_for("Cut at the reply length")
                shares.append(window.cpu_percent())
                app.quit()
            inside.append(history.latest().branch()[-1].details["decode_tps"])
    for name, speeds in ("run", alone), ("chat", inside):
        print(
            f"| {name} | {statistics.median(speeds):.1f} tokens/s, of",
            *(f"{s:.1f}" for s in speeds),
            "|",
        )
    kept = statistics.median(inside) / statistics.median(alone)
    print(f"| Kept | {kept:.0%}; the window takes {statistics.median(shares):.0f}% of a core |")


def _spread(times_s: list[float]) -> str:
    return f"{statistics.median(times_s):.3f} s, at worst {max(times_s):.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite-moe-1b")
    parser.add_argument("--only", choices=("start", "flood", "paste", "decode"))
    arguments = parser.parse_args()
    folder = Path() if arguments.only in ("flood", "paste") else installed_folder(arguments.model)
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOCALMLA_HOME"] = home
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users have compiled modules
        if arguments.only in (None, "start"):
            start(folder, Path(home))
        if arguments.only in (None, "flood"):
            flood()
        if arguments.only in (None, "paste"):
            paste(Path(home))
        if arguments.only in (None, "decode"):
            decode(folder, Path(home))


if __name__ == "__main__":
    main()
