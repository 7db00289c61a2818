"""The Hugging Face hub, with the library's own client, token, endpoint and offline mode."""

import contextlib
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from localmla.checkpoint.shards import Span, is_file_name
from localmla.errors import ModelError, ResourceError
from localmla.network import making_client
from localmla.reporting import Reporter
from localmla.store.retrying import Retries, Traffic

_Answer = TypeVar("_Answer")
_Body = Generator[tuple[int, bytes], None, None]  # chunks, each with its offset in the file

CONNECTIONS = 16
PATIENCE_S = 120
FIRST_PATIENCE_S = 3  # with no network at all, say so soon
# The most that HF_HUB_ETAG_TIMEOUT counts for. A mirror may fetch a file before it describes it.
LONGEST_LISTING_S, LONGEST_DESCRIPTION_S = 60, 300
_PARTIAL_CONTENT = 206


class RemoteFile(NamedTuple):
    size: int
    sha256: str | None  # the hub tags only large files with it


class Repository:
    """One revision: the first of `revisions` that still exists, or else the newest."""

    def __init__(self, name: str, revisions: Iterable[str], reporter: Reporter) -> None:
        self.name = name
        self._traffic = Traffic(name, reporter)
        self._described: dict[str, RemoteFile] = {}
        self._takes_ranges: bool | None = None
        self._parked: dict[str, tuple[int, bytes, _Body]] = {}
        if not hub.constants.HF_HUB_OFFLINE:
            with making_client():
                hub.get_session()
        self.revision, self.files = self._ask(lambda: self._listing(revisions), FIRST_PATIENCE_S)

    def _listing(self, revisions: Iterable[str]) -> tuple[str, set[str]]:
        if hub.constants.HF_HUB_OFFLINE:
            cached = Path(hub.hf_hub_download(self.name, "config.json")).parent
            return cached.name, {
                p.relative_to(cached).as_posix() for p in cached.rglob("*") if p.is_file()
            }
        api, info = hub.HfApi(), None
        timeout_s = min(hub.constants.HF_HUB_ETAG_TIMEOUT, LONGEST_LISTING_S)
        for revision in revisions:
            with contextlib.suppress(errors.RevisionNotFoundError):
                info = info or api.model_info(self.name, revision=revision, timeout=timeout_s)
        info = info or api.model_info(self.name, timeout=timeout_s)
        names = {file.rfilename for file in info.siblings or ()}
        inside = {name for name in names if all(map(is_file_name, name.split("/")))}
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
            timeout_s = min(hub.constants.HF_HUB_ETAG_TIMEOUT, LONGEST_DESCRIPTION_S)
            found = self._ask(
                lambda: hub.get_hf_file_metadata(self._url(file), timeout=timeout_s), PATIENCE_S
            )
            if found.size is None:
                raise ResourceError(f"The hub does not tell the size of {file}. Check HF_ENDPOINT.")
            checksum = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            self._described[file] = RemoteFile(found.size, checksum)
        return self._described[file]

    def connections_for(self, file: str) -> int:
        """Just one through a mirror that ignores ranges, since each would get the whole file."""
        if self._takes_ranges is None:
            self.read(Span(file, 0, 1))
        return CONNECTIONS if self._takes_ranges else 1

    def read(self, span: Span) -> bytes:
        return b"".join(self.stream(span))

    def stream(self, span: Span, stopped: threading.Event | None = None) -> Iterator[bytes]:
        """Goes on from the last byte whenever the connection breaks.

        `hf_hub_download` and `snapshot_download` fetch only whole files, and delete what they
        have of one when they are stopped.
        """
        retries = Retries(self._traffic, PATIENCE_S, stopped)
        while span.nbytes > 0:
            with retries.attempt():
                for chunk in self._chunks(span):
                    retries.note_progress()
                    span = span._replace(start=span.start + len(chunk))
                    yield chunk

    def _chunks(self, span: Span) -> Iterator[bytes]:
        """A response that runs on past the span is parked, to serve the span that follows."""
        parked = self._parked.pop(span.file, None)
        offset, chunk, body = parked or (0, b"", None)
        if body is None or offset > span.start:
            offset, chunk, body = 0, b"", self._body(span)
        while True:
            if wanted := chunk[max(0, span.start - offset) : span.stop - offset]:
                yield wanted
            if offset + len(chunk) >= span.stop:
                break
            if chunk and not wanted:  # skipping may take long, but is no silence
                self._traffic.note_answer()
            offset, chunk = next(body, (offset, b""))
            if not chunk:
                raise ConnectionError(f"{span.file} ended early")
        if self._takes_ranges is False and span.stop < self.describe(span.file).size:
            self._parked = {span.file: (offset, chunk, body)}
        elif offset + len(chunk) == span.stop:
            next(body, None)  # a connection is used again only once its response has ended

    def _body(self, span: Span) -> _Body:
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if is_part := span.nbytes < self.describe(span.file).size:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        url, timeout_s = self._url(span.file), hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", url, headers=headers, timeout=timeout_s) as response:
            hf_raise_for_status(response)
            is_range = response.status_code == _PARTIAL_CONTENT
            if is_part:
                self._takes_ranges = is_range
            # A cache may widen a range to its own blocks.
            stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            offset = int(stated[1]) if stated else span.start * is_range
            if offset > span.start:
                raise ConnectionError(f"another part of {span.file} came than was asked for")
            for chunk in response.iter_bytes():
                yield offset, chunk
                offset += len(chunk)

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _ask(self, question: Callable[[], _Answer], patience_s: float) -> _Answer:
        retries = Retries(self._traffic, patience_s)
        while True:
            with retries.attempt():
                answer = question()
                retries.note_progress()
                return answer
