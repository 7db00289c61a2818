"""Signals, and what a process's exit status says."""

import asyncio
import signal
from collections.abc import Callable

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def on_stop(callback: Callable[[], object]) -> None:
    """Makes the running event loop call this at Ctrl-C or `kill`."""
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, callback)


def on_termination(callback: Callable[[], object]) -> None:
    """Makes the running event loop call this at `kill`."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, callback)


def before_hang_up(callback: Callable[[], object]) -> None:
    """When the terminal goes, the running event loop calls this, and the process ends at once."""

    def hang_up() -> None:
        callback()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGHUP)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hang_up)


def ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def was_killed(status: int) -> bool:
    """Whether a child ended in the way that the system ends one when memory runs out."""
    return status == -signal.SIGKILL


def ending_signal(status: int) -> str | None:
    """In words. None if the child exited by itself."""
    return signal.strsignal(-status) if status < 0 else None
