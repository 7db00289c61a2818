"""When a request is tried again or given up, and what the user is told while it waits."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError

from localmla.errors import LocalmlaError, ResourceError
from localmla.reporting import Reporter
from localmla.store import failures

PAUSES_S = (0.25, 1, 2, 4, 8, 15, 30, 60)  # between tries that get no further
SILENCE_S = 5  # after so long with no byte from the hub, the user is told
LONGEST_RATE_LIMIT_S = 900  # in all, with no progress. The hub's windows last five minutes
_BETWEEN_NOTICES_S = 10  # of one kind, or every connection would say the same


class Traffic:
    """What the requests for one repository have in common, on whichever threads they run."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self.name, self._reporter = name, reporter
        self.progressed_at = -math.inf
        self.limited_until = -math.inf
        self._lock = threading.Lock()
        self._under_way, self._watched = 0, False
        self._quiet_since = 0.0
        self._noticed_at: dict[str, float] = {}

    def note_answer(self) -> None:
        self._quiet_since = time.monotonic()

    def note_progress(self) -> None:
        self._quiet_since = self.progressed_at = time.monotonic()

    def notice(self, kind: str, text: str) -> None:
        with self._lock:
            if time.monotonic() < self._noticed_at.get(kind, -math.inf) + _BETWEEN_NOTICES_S:
                return
            self._noticed_at[kind] = time.monotonic()
        self._reporter.notice(text)

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        with self._lock:
            if not self._under_way:
                self._quiet_since = time.monotonic()
            self._under_way += 1
            if not self._watched:
                self._watched = True
                threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._under_way -= 1

    def _watch(self) -> None:
        """Speaks each time a silence has doubled, and ends when no request is under way."""
        told_s = 0.0
        while True:
            time.sleep(SILENCE_S / 5)
            with self._lock:
                if not self._under_way:
                    self._watched = False
                    return
            if (silent_s := time.monotonic() - self._quiet_since) < SILENCE_S:
                told_s = 0
            elif silent_s >= 2 * told_s:
                told_s = silent_s
                self.notice("silence", f"Waiting for the hub: no answer for {silent_s:.0f} s.")


class Retries:
    """The tries of one request. They end after `patience_s` in which no request has progressed."""

    def __init__(
        self, traffic: Traffic, patience_s: float, stopped: threading.Event | None = None
    ) -> None:
        self._traffic, self._patience_s = traffic, patience_s
        self._stopped = stopped or threading.Event()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._since = time.monotonic()
        self._pauses_s: Sequence[float] = PAUSES_S
        self._rate_limited_s = 0.0

    def note_progress(self) -> None:
        self._traffic.note_progress()
        self._start_afresh()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, this either raises or returns when it is time for the next try."""
        self._sleep(self._traffic.limited_until - time.monotonic())
        started = time.monotonic()
        try:
            with self._traffic.request():
                yield
        except LocalmlaError:
            raise
        except Exception as error:
            self._sleep(0)
            if refusal := failures.refusal(error, self._traffic.name):
                raise refusal from None
            if (reset_s := failures.rate_limit_reset_s(error)) is not None:
                self._obey_rate_limit(reset_s)
            else:
                self._pause(failures.trouble(error), self._traffic.progressed_at > started)

    def _pause(self, trouble: failures.Trouble, others_progress: bool) -> None:
        stuck_s = time.monotonic() - max(self._since, self._traffic.progressed_at)
        if not others_progress and (not self._pauses_s or stuck_s >= self._patience_s):
            raise ResourceError(
                f"{self._traffic.name} cannot be downloaded: {trouble.cause}. {trouble.fix}, and "
                "run the command again; it goes on where it stopped."
            ) from None
        pause_s, *self._pauses_s = self._pauses_s or PAUSES_S[-1:]
        if pause_s >= 2:
            self._traffic.notice("retry", f"Trying again in {pause_s} s: {trouble.cause}.")
        self._sleep(pause_s)

    def _obey_rate_limit(self, reset_s: float) -> None:
        wait_s = max(reset_s + PAUSES_S[0], min(self._rate_limited_s, PAUSES_S[-1]))
        self._rate_limited_s += wait_s
        limit = "The hub's limit on requests is reached (HTTP 429)"
        if self._rate_limited_s > LONGEST_RATE_LIMIT_S:
            raise ResourceError(
                f"{limit}, for another {reset_s:.0f} s. {failures.TOKEN_ADVICE} Or run the command "
                "again later; it goes on where it stopped."
            ) from None
        self._since = time.monotonic() + wait_s
        self._traffic.limited_until = max(self._traffic.limited_until, self._since)
        self._traffic.notice("limit", f"{limit}. Waiting {wait_s:.0f} s. {failures.TOKEN_ADVICE}")

    def _sleep(self, seconds: float) -> None:
        if self._stopped.wait(max(0.0, seconds)):
            raise CancelledError
