"""What has been typed and not sent. It outlives its window, and goes to the next that opens."""

import uuid
from pathlib import Path
from typing import IO

from localmla.errors import ResourceError
from localmla.platform.locks import try_to_lock
from localmla.tui.chats.chat import Draft, Edit, joined
from localmla.tui.chats.history import History


class Drafts:
    """A window holds a lock while it has a draft. The system lifts it however the window ends."""

    def __init__(self, history: History) -> None:
        self._history, self._window = history, uuid.uuid4().hex
        self._kept = Draft()
        self._kept_edit: Edit | None = None
        self._lock: IO[bytes] | None = None

    def inherit(self) -> Draft:
        """Those of all the windows that have gone, as one."""
        for window, draft in self._history.drafts().items():
            if lock := self._claim(window):
                with lock:
                    self.keep(joined(self._kept, draft))
                    self._history.set_draft(window, Draft())
                    self._lock_path(window).unlink(missing_ok=True)
        return self._kept

    def keep(self, draft: Draft, edit: Edit | None = None) -> None:
        if (draft, edit) != (self._kept, self._kept_edit):
            self._lock = self._lock or self._claim(self._window)
            self._history.set_draft(self._window, draft, edit)
            self._kept, self._kept_edit = draft, edit
            if not (any(draft) or edit):
                self.close()

    def close(self) -> None:
        if self._lock:
            self._lock_path(self._window).unlink(missing_ok=True)
            self._lock.close()
            self._lock = None

    def _lock_path(self, window: str) -> Path:
        return self._history.path.parent / "locks" / f"window-{window}"

    def _claim(self, window: str) -> IO[bytes] | None:
        path = self._lock_path(window)
        try:
            path.parent.mkdir(exist_ok=True)
            return try_to_lock(path)
        except OSError as error:
            raise ResourceError(
                f"The draft is not saved. Check {path}: {error.strerror}."
            ) from None
