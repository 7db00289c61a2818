"""Lets any number of threads share an engine, which only one may use at a time."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from localmla.errors import LocalmlaError

T = TypeVar("T")


@dataclass(eq=False)
class _Task(Generic[T]):
    work: Generator[T, None, None]
    results: deque[T] = field(default_factory=deque)  # that its reader has not taken yet
    error: Exception | None = None
    is_finished: bool = False
    is_abandoned: bool = False  # by its reader

    def advance(self) -> None:
        try:
            self.results.append(next(self.work))
        except StopIteration:
            self.is_finished = True
        except Exception as error:  # for its own reader, which may be another thread
            self.fail(error)
        except BaseException:
            self.fail(LocalmlaError("This reply was interrupted. Ask again."))
            raise

    def fail(self, error: Exception) -> None:
        if not self.is_finished:
            self.error, self.is_finished = error, True


class RequestQueue:
    """Runs generators that use the engine, one after the other, first come, first served.

    It has no thread of its own. A reader that waits for a result advances the oldest generator,
    whether or not that is its own, so a reply that nobody reads blocks no other.
    """

    def __init__(self, close_engine: Callable[[], None]) -> None:
        self._close_engine = close_engine
        self._tasks: deque[_Task[Any]] = deque()
        self._changed = threading.Condition()
        self._engine_user: int | None = None  # the thread that is inside the engine
        self._is_closed = False

    def run(self, work: Generator[T, None, None]) -> Generator[T, None, None]:
        """Yields what `work` yields. It joins the queue when the first result is asked for."""
        task = _Task(work)
        with self._changed:
            self._tasks.append(task)
        try:
            while not task.is_finished or task.results:
                if task.results:
                    yield task.results.popleft()
                else:
                    self._advance_for(task)
            if task.error:
                raise task.error
        finally:
            # The garbage collector may run this in the middle of a step, so it must not wait.
            task.is_abandoned = True
            with self._changed:
                if self._engine_user is None:
                    self._clean_up()

    def close(self) -> None:
        """Waits for the step under way. Unfinished generators end with an error."""
        with self._changed:
            self._is_closed = True
            # A signal handler that has interrupted a step leaves the rest to that step's end.
            if self._engine_user != threading.get_ident():
                self._changed.wait_for(lambda: self._engine_user is None)
                self._clean_up()

    def _advance_for(self, task: _Task[T]) -> None:
        """Advances the oldest task once, unless another thread brings news for this one first."""
        thread = threading.get_ident()
        try:
            with self._changed:
                while self._engine_user is not None and not (task.results or task.is_finished):
                    self._changed.wait()
                if task.results or task.is_finished:
                    return
                self._engine_user = thread
            if not self._is_closed:
                self._tasks[0].advance()
        finally:
            with self._changed:
                if self._engine_user == thread:
                    self._clean_up()

    def _clean_up(self) -> None:
        """Drops the tasks that are over, and frees the engine. The caller holds `_changed`."""
        self._engine_user = threading.get_ident()
        try:
            for task in list(self._tasks):
                if self._is_closed:
                    task.fail(LocalmlaError("This model is closed. Load it again."))
                if task.is_finished or task.is_abandoned:
                    self._tasks.remove(task)
                    task.work.close()
            if self._is_closed:
                self._close_engine()
        finally:
            self._engine_user = None
            self._changed.notify_all()
