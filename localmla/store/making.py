"""From a source to a quantized folder. Whatever can be refused is refused before a download."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from localmla.chat.files import VOCABULARIES
from localmla.chat.gguf.vocabulary import GgufVocabulary
from localmla.checkpoint.config import claimed_mtp_layers, parse_architecture
from localmla.checkpoint.gguf.base import base_config
from localmla.checkpoint.gguf.config import family_of, gguf_config
from localmla.checkpoint.gguf.shape import gguf_shape
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from localmla.checkpoint.multimodal import text_config
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import DamagedError, Stored, refuse_lfs_pointer
from localmla.checkpoint.sources import ADAPTER_CONFIG, base_hint
from localmla.errors import InputError, ModelError, ResourceError
from localmla.files import check_space, on_same_disk, written_bytes
from localmla.formats.format import Format
from localmla.quant.job import Feed, Source, Wanted
from localmla.quant.recipe import FITTED
from localmla.quant.sizing import Sizer
from localmla.quant.staging import partial_of
from localmla.reporting import Reporter
from localmla.retrieval.extra import missing_extra
from localmla.retrieval.layout import RetrievalKind, kind_among
from localmla.sizes import show_file_size
from localmla.store import gguf_install, retrievers, shared
from localmla.store.fit import offer_to_fit, sized
from localmla.store.home import Slot
from localmla.store.names import resolve_source
from localmla.store.origin import Origin, installed_gguf, refuse_lfs_pointers_in
from localmla.store.owned import SOURCE
from localmla.store.ready_quantized import kept_formats
from localmla.store.tables import table_bytes_in, table_bytes_of

if TYPE_CHECKING:
    from localmla.store.snapshot import Snapshot
    from localmla.store.streaming import ShardStream


class Cost(NamedTuple):
    name: str
    download_bytes: int
    installed_bytes: int
    table_bytes: int = 0  # of those, an n-gram table's


Approve = Callable[[Cost], None]  # raises to decline
# The folder for a result, by the name of its scheme. It raises if that is taken, unless by a
# model with these very checksums.
Destination = Callable[[str, Manifest | None], Path]


@dataclass(frozen=True)
class Order:
    source: Path | Slot
    wanted: Wanted = field(default_factory=Wanted)
    base: str | None = None
    keep_source: bool = False
    converts: bool = False  # whether a GGUF file is quantized though no scheme is asked for


def make(order: Order, destination: Destination, reporter: Reporter, approve: Approve) -> Path:
    try:
        with contextlib.ExitStack() as stack:
            return _Making(order, destination, reporter, approve, stack).run()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ResourceError(
            f"The disk is full ({error.strerror}). Free some space and run the command again; it "
            "goes on where it stopped."
        ) from None
    except DamagedError as error:
        if isinstance(order.source, Slot) and order.source.download.paths():
            fix = f"`localmla rm {order.source.bare_name}` removes what has been downloaded."
            raise DamagedError(f"{error} {fix}") from None
        raise


@dataclass
class _Making:
    order: Order
    destination: Destination
    reporter: Reporter
    approve: Approve
    stack: contextlib.ExitStack
    snapshots: "dict[Origin, Snapshot]" = field(default_factory=dict)  # the origins on the hub

    def run(self) -> Path:
        wanted, origin = self.order.wanted, self._open(self.order.source)
        if origin.kind == "model" and (kind := kind_among(origin.present, origin.fetch)):
            return self._install_retriever(origin, kind)
        if origin.kind == "model" and MANIFEST in origin.present and not self.order.base:
            manifest = shared.manifest_of(origin.fetch(MANIFEST).parent)
            if wanted.is_default or wanted.is_met_by(manifest):
                return self._copy(origin, manifest)
        base = self._base_of(origin)
        model = base or origin  # which has the config
        config = _config_of(origin, base)
        if origin.kind == "gguf" and wanted.is_default and not self.order.converts:
            return self._install_gguf(origin, base)
        self._size_up(config)
        wanted = self.order.wanted
        wanted.check(parse_architecture(config))
        self._require_vocabulary(model)
        # Of a GGUF file's base, only the config and the tokenizer count.
        weighty = [origin] if origin.kind == "gguf" else [origin, model]
        files = {each: each.small_files() for each in (origin, model)}
        stream = None if origin.kind == "gguf" else self._stream(model)
        for each in weighty:
            if not (stream and each is model):
                files[each] = [*each.small_files(), *each.weights()]
        formats = None
        if stream and not base:
            formats = kept_formats(model, config, wanted.recipe, lambda: stream.headers)
        idle_bytes = self._weigh(config, files, stream, formats)
        for each, names in files.items():
            each.fetch_all(names, self.reporter)
            if each.path.is_dir():  # a lone file's neighbours have nothing to do with it
                refuse_lfs_pointers_in(each.folder)
        tensors = stream.tensors(config, idle_bytes) if stream else None
        out = self._quantize(origin, base, tensors, stream or Feed())
        if self.order.keep_source:
            for each, snapshot in self.snapshots.items():
                if each in weighty:
                    self.reporter.notice(f"The source is kept in {snapshot.keep(self.reporter)}.")
        return out

    def _size_up(self, config: Settings) -> None:
        sizer = Sizer(parse_architecture(config), claimed_mtp_layers(config))
        wanted = self.order.wanted
        if wanted.size_bytes or wanted.fits:
            self.order = replace(self.order, wanted=sized(wanted, sizer, self.reporter))
        elif wanted.is_default and not (self.order.converts or _keeps_values(config)):
            offer_to_fit(sizer, self.reporter)

    def _require_vocabulary(self, model: Origin) -> None:
        is_checked = model in self.snapshots and model.kind != "gguf"
        if is_checked and not set(model.present) & set(VOCABULARIES):
            raise ModelError(
                f"{model.repository} has no {' or '.join(VOCABULARIES)}. Name another."
            )

    def _open(self, source: Path | Slot, needs_weights: bool = True) -> Origin:
        if isinstance(source, Path):
            return Origin.at(source)
        if (source.file or source.scheme not in (None, SOURCE)) and (found := source.find()):
            return Origin.at(found.folder)
        if (kept := source.kept_source()) and source.scheme in (None, SOURCE):
            path = kept / Path(source.file).name if source.file else kept
            if path.exists():
                return Origin(Origin.at(path).path, source.repository, kept.name)
        if (source.scheme and not source.names_gguf) or not source.on_hub:
            raise source.not_installed()
        from localmla.store.snapshot import Snapshot

        opened = Snapshot.of if needs_weights else Snapshot.for_a_look
        snapshot = self.stack.enter_context(opened(source, self.reporter))
        if snapshot.kind == "gguf":  # it may be installed under another of its names
            same_file = Slot(source.repository, file=snapshot.gguf_model.file)
            if found := same_file.find():
                return Origin.at(found.folder)
        self.snapshots[snapshot] = snapshot
        return snapshot

    def _base_of(self, origin: Origin) -> Origin | None:
        name = self.order.base
        if origin.kind == "model":
            if name:
                raise InputError("The source is a whole model. Leave out --base.")
            return None
        if origin.kind == "gguf" and not name:
            manifest = installed_gguf(origin.path)
            has_base = manifest and "config.json" in manifest.sha256
            return Origin(origin.folder, manifest.base) if manifest and has_base else None
        name = name or base_hint(origin.fetch(ADAPTER_CONFIG).parent)
        if not name:
            raise InputError("The adapter does not name its base. Name it with --base MODEL.")
        try:
            base = resolve_source(name)
        except ModelError as error:
            raise ModelError(f"The base {error} Name another with --base MODEL.") from None
        # An adapter is merged into the original, if there is one. Any scheme has a config.
        if isinstance(base, Slot) and not base.scheme:
            folders = [each for each in base.schemes() if not each.gguf]
            base = folders[0] if folders and (origin.kind == "gguf" or not base.on_hub) else base
        found = self._open(base, origin.kind == "adapter")
        if found.kind not in (("model", "gguf") if origin.kind == "adapter" else ("model",)):
            raise InputError(f"The base {name} is no whole model. Name the original with --base.")
        return found

    def _stream(self, model: Origin) -> "ShardStream | None":
        """If there are shards to download, whose headers can be read ahead of them."""
        shards, snapshot = model.weights(), self.snapshots.get(model)
        if not snapshot or self.order.wanted.calibrate:
            return None
        if not all(shard.endswith(".safetensors") for shard in shards):
            return None
        from localmla.store.streaming import ShardStream

        return ShardStream(snapshot, shards, not self.order.keep_source, self.reporter)

    def _weigh(
        self,
        config: Settings,
        files: dict[Origin, list[str]],
        stream: "ShardStream | None",
        formats: dict[Entry, Format] | None,
    ) -> int:
        """Checks the free space, from the config and the sizes of the files, and asks.

        `formats` are the result's, if the source keeps its own.
        Returns how much of the result's room the download may use until it is needed.
        """
        wanted = self.order.wanted
        whole = sum(origin.missing_bytes(names) for origin, names in files.items())
        download = whole + (stream.missing_bytes() if stream else 0)
        size = wanted.recipe.installed_bytes(parse_architecture(config), claimed_mtp_layers(config))
        if formats:
            size = sum(format.stored_bytes(*entry.shape) for entry, format in formats.items())
        elif wanted.recipe.scheme == "none" and _is_quantized(config):
            size = min(size, download)
        if wanted.calibrate:
            kept = sum(origin.size_of(name) for origin, names in files.items() for name in names)
            self.reporter.notice(
                f"Calibration keeps the whole source until it is done: {show_file_size(kept)} "
                f"of disk, beside {show_file_size(size)} for the result."
            )
        if not self.snapshots:  # the exact size and name are then known soon enough
            return 0
        out, folder = self.destination(wanted.name(), None), next(iter(self.snapshots)).folder
        unwritten = size - written_bytes(partial_of(out))
        room, spare = (stream.room_bytes(), stream.spare_bytes(out)) if stream else (0, 0)
        check_space((folder, whole + room), (out, unwritten - spare))
        self.approve(Cost(self._title, download, size, table_bytes_of(config, formats or {})))
        return unwritten if on_same_disk(folder, out) else 0

    def _quantize(
        self, origin: Origin, base: Origin | None, tensors: dict[str, Stored] | None, feed: Feed
    ) -> Path:
        from localmla.checkpoint.opening import open_source
        from localmla.quant.pipeline import write_quantized
        from localmla.quant.probing import measure_sensitivities
        from localmla.quant.targets import choose_targets

        wanted = self.order.wanted
        checkpoint = open_source(origin.path, base.path if base else None, tensors, to_convert=True)
        if wanted.size_bytes:  # the config may have been wrong about types and MTP layers
            sizer = Sizer(checkpoint.architecture, len(checkpoint.mtp_layers), checkpoint.format)
            wanted = replace(wanted, recipe=sizer.recipe(wanted.size_bytes))
        targets = choose_targets(checkpoint, wanted.recipe)
        made = {f.element for e, f in targets.formats.items() if f != checkpoint.format(e)}
        if wanted.calibrate and made.isdisjoint(FITTED):
            raise InputError(
                "The source is quantized already, which leaves --calibrate nothing to improve. "
                "Start from the original model, or drop --calibrate."
            )
        for notice in targets.notices:
            self.reporter.notice(notice)
        # A lone file may lie among others that have nothing to do with it.
        is_apart = base is not None or origin.kind == "gguf"
        has_folder = is_apart and (origin.path.is_dir() or origin.repository)
        source = Source(
            checkpoint,
            identity=origin.identity + (base.identity if base else ""),
            feed=feed,
            repository=origin.repository,
            revision=origin.revision,
            base=base.repository if base else None,
            own_folder=origin.folder if has_folder else None,
        )
        out = self.destination(wanted.name(targets.scheme), None)
        if wanted.size_bytes and wanted.calibrate:  # so the whole source is at hand
            own = measure_sensitivities(checkpoint, self.reporter, wanted.threads)
            wanted = replace(wanted, recipe=sizer.recipe(wanted.size_bytes, own))
            targets = choose_targets(checkpoint, wanted.recipe)
        write_quantized(source, wanted, targets, out, self.reporter)
        return out

    def _copy(self, origin: Origin, manifest: Manifest) -> Path:
        out = self.destination(manifest.recipe, manifest)
        if read_manifest(out):  # it is the same model
            return out
        names = [name for name in manifest.sha256 if name in origin.present]
        download, size = origin.missing_bytes(names), sum(map(origin.size_of, names))
        if snapshot := self.snapshots.get(origin):
            linked = sum(snapshot.size_of(name) for name in names if not snapshot.hub.cached(name))
            check_space((origin.folder, download), (out, size - linked))
            self.approve(Cost(self._title, download, size))
        else:
            check_space((out, size))
        origin.fetch_all(names, self.reporter)
        shared.copy_unchanged(origin.folder, out, self._title, bool(snapshot), self.reporter)
        return out

    def _install_gguf(self, origin: Origin, base: Origin | None) -> Path:
        if base:
            self._require_vocabulary(base)
            base_config(base.folder, origin.gguf_header)  # refuses one that does not fit
        else:
            gguf_shape(origin.gguf_header)  # a missing tensor is found before the download
        manifest = gguf_install.new_manifest(origin, base)
        files = gguf_install.files_to_install(origin, base)
        out = self.destination(manifest.recipe, manifest)
        if not read_manifest(out):  # or it is the same model
            self._fetch_unchanged(origin, list(files.values()), out)
            gguf_install.install_files(files, manifest, out, self.reporter)
        source = self.order.source
        if isinstance(source, Slot) and source.names_gguf and source.scheme:
            gguf_install.add_tag(out, shared.manifest_of(out), source.scheme)
        return out

    def _install_retriever(self, origin: Origin, kind: RetrievalKind) -> Path:
        order = self.order
        if not order.wanted.is_default or order.base or order.converts or order.keep_source:
            raise InputError(
                f"{self._title} is no chat model: the {kind} is installed as it is. Use `localmla "
                "pull` with no flag but --name."
            )
        snapshot = self.snapshots.get(origin)
        names = retrievers.files_to_install(origin, snapshot is not None)
        out, download = self.destination(kind, None), origin.missing_bytes(names)
        size = sum(map(origin.size_of, names))
        copied = sum(origin.size_of(name) for name in names if not origin.is_download(name))
        check_space((origin.folder if download else out, download), (out, copied))
        if snapshot:
            self.approve(Cost(self._title, download, size))
        hub = snapshot.hub if snapshot else None
        retrievers.install_files(origin, hub, names, kind, out, self.reporter)
        if advice := missing_extra():
            self.reporter.notice(advice)
        return out

    def _fetch_unchanged(self, origin: Origin, files: list[gguf_install.File], out: Path) -> None:
        names = [file.name for file in files if file.origin is origin]
        download, size = origin.missing_bytes(names), sum(map(origin.size_of, names))
        copied = sum(origin.size_of(name) for name in names if not origin.is_download(name))
        check_space((origin.folder if download else out, download), (out, copied))
        if origin in self.snapshots:
            self.approve(Cost(self._title, download, size, table_bytes_in(origin.gguf_header)))
        origin.fetch_all(names, self.reporter)

    @property
    def _title(self) -> str:
        source = self.order.source
        if isinstance(source, Slot) and source.file:
            return f"{source.repository}/{source.file}"
        return source.name if isinstance(source, Slot) else str(source)


def _is_quantized(config: Settings) -> bool:
    return "quantization_config" in text_config(config)


def _keeps_values(config: Settings) -> bool:
    """Whether the source may stay as it is rounded. Block fp8 counts as an original."""
    settings = text_config(config).section("quantization_config")
    return _is_quantized(config) and settings.values.get("quant_method") != "fp8"


def _config_of(origin: Origin, base: Origin | None) -> Settings:
    if origin.kind == "gguf":
        family_of(origin.gguf_header)  # refuses what no base would mend
    if (model := base or origin).kind == "gguf" and not model.path.is_dir():
        config = gguf_config(model.gguf_header)
        GgufVocabulary(model.gguf_header.metadata)  # refuses a tokenizer that is not known
        return config
    refuse_lfs_pointer(file := model.fetch("config.json"))
    return Settings.read(file)
