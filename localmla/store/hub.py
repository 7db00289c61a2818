"""Downloads from the Hugging Face hub, with the library's own token, endpoint and offline mode."""

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from localmla.chat.files import CHAT_FILES, VOCABULARIES
from localmla.checkpoint.shards import weight_files
from localmla.errors import LocalmlaError, ModelError, ResourceError
from localmla.files import sha256
from localmla.reporting import Advance, Reporter


class Snapshot:
    """One revision of a repository, gathered in a folder.

    A file that is in the user's own hub cache is linked, and not fetched again.
    """

    def __init__(self, repository: str, root: Path) -> None:
        self.repository = repository
        self._remote: dict[str, hub.HfFileMetadata] = {}
        with self._explained():
            if hub.constants.HF_HUB_OFFLINE:
                cached = Path(hub.hf_hub_download(repository, "config.json")).parent
                self.revision, self.present = cached.name, {path.name for path in cached.iterdir()}
            else:
                info = _revision_to_fetch(repository, root)
                self.revision = info.sha or "main"
                self.present = {file.rfilename for file in info.siblings or ()}
        if "config.json" not in self.present:
            raise ModelError(f"{repository} has no config.json. Name a Hugging Face style model.")
        self.folder = root / re.sub(r"\W", "", self.revision)

    def needed(self) -> list[str]:
        if not self.present.intersection(VOCABULARIES):
            raise ModelError(f"{self.repository} has no {' or '.join(VOCABULARIES)}. Name another.")
        weights = weight_files(self.present, self.fetch)
        extras = [n for n in self.present if n in CHAT_FILES or re.fullmatch(r"LICENSE[^/]*", n)]
        return [*sorted(extras), *weights]

    def missing_bytes(self, names: list[str]) -> int:
        missing = [name for name in names if not self._at_hand(name)]
        with self._explained(), ThreadPoolExecutor(8) as pool:
            sizes = [remote.size or 0 for remote in pool.map(self._describe, missing)]
        started = [path for path in map(self._partial, missing) if path.exists()]
        return max(0, sum(sizes) - sum(path.stat().st_size for path in started))

    def fetch_all(self, names: list[str], reporter: Reporter) -> Path:
        with reporter.task("Downloading", self.missing_bytes(names)) as advance:
            for name in names:
                self.fetch(name, advance)
        return self.folder

    def fetch(self, name: str, advance: Advance = lambda _: None) -> Path:
        path, found = self.folder / name, self._at_hand(name)
        self.folder.mkdir(parents=True, exist_ok=True)
        if found is None:
            self._download(name, advance)
        elif found != path:
            path.unlink(missing_ok=True)
            path.symlink_to(found.resolve())
        return path

    def _download(self, name: str, advance: Advance) -> None:
        """`hf_hub_download` would start a broken file again from its first byte."""
        partial = self._partial(name)
        with self._explained(), partial.open("ab") as file:
            remote = self._describe(name)
            if file.tell() > (remote.size or 0):
                file.truncate(file.seek(0))
            http_get(
                self._url(name),
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(),
                expected_size=remote.size,
                tqdm_class=_progress_to(advance),
            )
        # The hub tags a large file with its SHA-256.
        if re.fullmatch("[0-9a-f]{64}", remote.etag or "") and sha256(partial) != remote.etag:
            partial.unlink()
            raise ResourceError(f"{name} arrived damaged, and is removed. Run the command again.")
        partial.replace(self.folder / name)

    def _describe(self, name: str) -> hub.HfFileMetadata:
        if name not in self._remote:
            self._remote[name] = hub.get_hf_file_metadata(self._url(name))
        return self._remote[name]

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.repository, name, revision=self.revision)

    def _partial(self, name: str) -> Path:
        return self.folder / f".{name}.partial"

    def _at_hand(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        found = hub.try_to_load_from_cache(self.repository, name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LocalmlaError:
            raise
        except Exception as error:  # the HTTP client, and so its errors, vary with the version
            if isinstance(error, OSError) and error.errno:  # a fault of the disk
                raise
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> LocalmlaError:
        if hub.constants.HF_HUB_OFFLINE:
            return ResourceError(
                f"{self.repository} is not all in the hub's cache, and HF_HUB_OFFLINE is set. "
                "Unset it to download the model."
            )
        if isinstance(error, errors.GatedRepoError):
            return ModelError(
                f"{self.repository} is gated. Accept its terms on the hub, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        refusal = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if refusal in (401, 403, 404):
            return ModelError(
                f"{self.repository} is no folder here, and the hub does not give it out (HTTP "
                f"{refusal}). Check the name; for a private model run `hf auth login`."
            )
        cause = str(error).partition("\n")[0] or type(error).__name__
        return ResourceError(
            f"The download of {self.repository} failed: {cause}. Check the connection and run the "
            "command again; it goes on where it stopped."
        )


def _revision_to_fetch(repository: str, root: Path) -> hub.ModelInfo:
    """The one that is under way, so that a new commit does not undo days of download."""
    for started in root.glob("*"):
        with contextlib.suppress(errors.RevisionNotFoundError):
            return hub.model_info(repository, revision=started.name)
    return hub.model_info(repository)


def _progress_to(advance: Advance) -> type:
    class Forwarder(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})

        def update(self, count: float | None = 1) -> None:
            advance(count or 0)

    return cast(type, Forwarder)
