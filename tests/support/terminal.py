"""`localmla chat` as a process of its own, on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import subprocess
import termios
import threading
import time

from tests.support.cli import command, environment

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Terminal:
    def __init__(self, *arguments, size=(160, 48), through=(), name="chat", **variables):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, size[::-1])
        given = environment(TERM="xterm-256color", COLORTERM="truecolor")
        given = {k: v for k, v in given.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
        self.output = []  # of (when it came, what came)
        self.start_s = time.perf_counter()
        self.process = subprocess.Popen(
            [*through, *command(name, *arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env=given | variables,
            start_new_session=True,
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def wait_for(self, words, since=0, timeout_s=120):
        """Returns when they were drawn."""
        deadline_s, tail = time.perf_counter() + timeout_s, ""
        while time.perf_counter() < deadline_s and (self._reader.is_alive() or self.output[since:]):
            for when_s, data in self.output[since:]:
                tail, since = tail[-4000:] + data.decode(errors="ignore"), since + 1
                if words in _ESCAPES.sub("", tail):
                    return when_s
            time.sleep(0.02)
        raise AssertionError(f"{words!r} never came, after: {_ESCAPES.sub('', tail)}")

    def quit(self):
        self.type("\x11")
        return self.process.wait(30)

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 2**16):
                self.output.append((time.perf_counter(), data))
