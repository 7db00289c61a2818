"""The Hugging Face hub, with the library's own token, endpoint and offline mode."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from localmla.errors import LocalmlaError, ModelError, ResourceError
from localmla.reporting import Reporter
from localmla.store.catalogue import listing_of
from localmla.store.home import Slot

_Answer = TypeVar("_Answer")

_PAUSES_S = (0.25, 1, 2, 4, 8, 15, 30, 60)  # between tries that get no further
_FIRST_PAUSES_S = _PAUSES_S[:3]  # with no network at all, say so soon
_TOO_MANY_REQUESTS = 429


class RemoteFile(NamedTuple):
    size: int
    sha256: str | None  # the hub tags only large files with it


class Repository:
    """One revision: the first of `revisions` that still exists, or else the newest."""

    def __init__(self, name: str, revisions: Iterable[str], reporter: Reporter) -> None:
        self.name = name
        self._reporter = reporter
        self._described: dict[str, RemoteFile] = {}
        self.revision, self.files = self._ask(lambda: self._listing(revisions), _FIRST_PAUSES_S)

    def _listing(self, revisions: Iterable[str]) -> tuple[str, set[str]]:
        if hub.constants.HF_HUB_OFFLINE:
            cached = Path(hub.hf_hub_download(self.name, "config.json")).parent
            return cached.name, {path.name for path in cached.iterdir()}
        api, info = hub.HfApi(), None
        for revision in revisions:
            with contextlib.suppress(errors.RevisionNotFoundError):
                info = info or api.model_info(self.name, revision=revision)
        info = info or api.model_info(self.name)
        names = {file.rfilename for file in info.siblings or ()}
        inside = {name for name in names if {"", ".", ".."}.isdisjoint(name.split("/"))}
        return re.sub(r"\W", "", info.sha or "") or "main", inside

    def cached(self, file: str) -> Path | None:
        """In the user's own hub cache."""
        if file not in self.files:  # an index may name anything
            return None
        found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def describe(self, file: str) -> RemoteFile:
        if file not in self._described:
            if file not in self.files and not hub.constants.HF_HUB_OFFLINE:
                raise ModelError(f"{self.name} has no {file}. Name a repository that is whole.")
            found = self._ask(lambda: hub.get_hf_file_metadata(self._url(file)), _PAUSES_S)
            if found.size is None:
                raise ResourceError(f"The hub does not tell the size of {file}. Check HF_ENDPOINT.")
            checksum = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            self._described[file] = RemoteFile(found.size, checksum)
        return self._described[file]

    def stream(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        """Those bytes of a file, going on from the last one whenever the connection breaks.

        `hf_hub_download` would delete what it has got of a file, and start it again.
        """
        pauses_s = iter(_PAUSES_S)
        while start < stop:
            try:
                for chunk in self._request(file, start, stop):
                    start, pauses_s = start + len(chunk), iter(_PAUSES_S)
                    yield chunk
            except Exception as error:
                self._pause_after(error, next(pauses_s, None))

    def _request(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if stop < self.describe(file).size:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        elif start:
            headers["Range"] = f"bytes={start}-"
        with http_stream_backoff(
            "GET",
            self._url(file),
            headers=headers,
            timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),
            retry_on_status_codes=_TOO_MANY_REQUESTS,  # it knows how long the hub wants us to wait
        ) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # a proxy may ignore the range
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - position) : stop - position]:
                    yield wanted
                if (position := position + len(chunk)) > stop:
                    break
        if position < stop:
            raise ConnectionError(f"{file} ended after {position:,} of {stop:,} bytes")

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _ask(self, question: Callable[[], _Answer], pauses_s: Sequence[float]) -> _Answer:
        remaining = iter(pauses_s)
        while True:
            try:
                return question()
            except Exception as error:
                self._pause_after(error, next(remaining, None))

    def _pause_after(self, error: Exception, pause_s: float | None) -> None:
        """Or raises. The HTTP client, and so its errors, vary with the library's version."""
        if isinstance(error, LocalmlaError):
            raise error
        if refusal := self._refusal(error):
            raise refusal from None
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if pause_s is None:
            raise ResourceError(
                f"The download of {self.name} failed: {cause}. Check the connection and run the "
                "command again; it goes on where it stopped."
            ) from None
        if pause_s >= 2:
            self._reporter.notice(
                f"The hub does not answer ({cause}). Trying again in {pause_s} s."
            )
        time.sleep(pause_s)

    def _refusal(self, error: Exception) -> LocalmlaError | None:
        """A fault that no other try would mend."""
        if hub.constants.HF_HUB_OFFLINE:
            return ResourceError(
                f"{self.name} is not all in the hub's cache, and HF_HUB_OFFLINE is set. "
                "Unset it to download the model."
            )
        if isinstance(error, errors.GatedRepoError):
            return ModelError(
                f"{self.name} is gated. Accept its terms on the hub, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.HFValidationError):
            return ModelError(f"{self.name} is no folder here, and no name on the hub. Check it.")
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) and listing_of(self.name):
            return ModelError(
                f"The hub does not give {self.name} out (HTTP {status}). Check that no proxy or "
                "HF_ENDPOINT blocks it, and that any HF_TOKEN is valid."
            )
        if status in (401, 403, 404):
            return ModelError(
                f"{self.name} is no folder here, and the hub does not give it out (HTTP "
                f"{status}). {Slot(self.name).if_mistyped()}Check the name; for a private model "
                "set HF_TOKEN."
            )
        return None
