"""Downloads from the Hugging Face hub, with the library's own token, endpoint and offline mode."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from localmla.chat.files import CHAT_FILES, VOCABULARIES
from localmla.checkpoint.shards import weight_files
from localmla.errors import LocalmlaError, ModelError, ResourceError
from localmla.files import sha256
from localmla.reporting import Advance, Reporter


class Snapshot:
    """One revision of a repository. Files in the user's own hub cache are not fetched again."""

    def __init__(self, repository: str, folder: Path) -> None:
        self.repository = repository
        self._own_cache = folder / "cache"
        self._sizes: dict[str, int] = {}
        with self._explained():
            if hub.constants.HF_HUB_OFFLINE:
                cached = Path(hub.hf_hub_download(repository, "config.json")).parent
                self.revision, self.present = cached.name, {path.name for path in cached.iterdir()}
            else:
                info = hub.model_info(repository)
                self.revision = info.sha or "main"
                self.present = {file.rfilename for file in info.siblings or ()}
        if "config.json" not in self.present:
            raise ModelError(
                f"{repository} has no config.json. Name a model in transformers' layout."
            )
        self.folder = folder / "files"  # links to whichever cache has each

    def needed(self) -> list[str]:
        if not self.present.intersection(VOCABULARIES):
            raise ModelError(f"{self.repository} has no {' or '.join(VOCABULARIES)}. Name another.")
        weights = weight_files(self.present, self.fetch)
        extras = [n for n in self.present if n in CHAT_FILES or re.fullmatch(r"LICENSE[^/]*", n)]
        return [*sorted(extras), *weights]

    def missing_bytes(self, names: list[str]) -> int:
        with self._explained():
            for name in names:
                if name not in self._sizes and not self._cached(name):
                    self._sizes[name] = self._download(name, dry_run=True).file_size
        return sum(self._sizes[name] for name in names if not self._cached(name))

    def fetch_all(self, names: list[str], reporter: Reporter) -> Path:
        with reporter.task("Downloading", self.missing_bytes(names)) as advance:
            for name in names:
                self.fetch(name, advance)
        return self.folder

    def fetch(self, name: str, advance: Advance = lambda _: None) -> Path:
        with self._explained():
            if not (path := self._cached(name)):
                path = Path(self._download(name, tqdm_class=_progress_to(advance)))
                _check_content(path)
        self.folder.mkdir(parents=True, exist_ok=True)
        link = self.folder / name
        link.unlink(missing_ok=True)
        link.symlink_to(path.resolve())
        return link

    def _download(self, name: str, **options: Any) -> Any:
        return hub.hf_hub_download(
            self.repository, name, revision=self.revision, cache_dir=self._own_cache, **options
        )

    def _cached(self, name: str) -> Path | None:
        for cache in (None, self._own_cache):
            found = hub.try_to_load_from_cache(self.repository, name, cache, self.revision)
            if isinstance(found, str):
                return Path(found)
        return None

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
                f"{self.repository} is gated. Accept its terms on the hub, then run `hf auth login` "
                "or set HF_TOKEN."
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
            "command again; finished files are kept."
        )


def _progress_to(advance: Advance) -> type:
    class Forwarder(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            advance(options.get("initial", 0))
            super().__init__(*arguments, **{**options, "disable": True})

        def update(self, count: float | None = 1) -> None:
            advance(count or 0)

    return cast(type, Forwarder)


def _check_content(path: Path) -> None:
    """The cache names a large file by its SHA-256."""
    blob = path.resolve()
    if re.fullmatch("[0-9a-f]{64}", blob.name) and sha256(blob) != blob.name:
        blob.unlink()
        path.unlink(missing_ok=True)
        raise ResourceError(f"{path.name} arrived damaged, and is removed. Run the command again.")
