"""Writes a checkpoint again in a recipe's formats, as its bytes arrive."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from localmla.chat.encoder import Encoder
from localmla.chat.source import open_chat_source
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.lora import BALANCED_MARK
from localmla.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    MODEL_CARD,
    Manifest,
    format_table,
)
from localmla.checkpoint.packings.bits import bytes_of
from localmla.checkpoint.shards import DamagedError
from localmla.errors import ModelError, ResourceError
from localmla.files import check_space, delete, flush, sha256, written_bytes
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.platform.gpu_check import GpuFacts
from localmla.quant import extras
from localmla.quant.backends import torch_threads
from localmla.quant.built_in import Follower, built_in_passages, text_sha256
from localmla.quant.compressed import quantization_config
from localmla.quant.convert import Converter
from localmla.quant.fitting import LayerFit, MixerFit
from localmla.quant.job import BUILT_IN, CorruptFile, Source, Wanted, damaged_twice
from localmla.quant.journal import Journal
from localmla.quant.openings import likely_openings
from localmla.quant.passages import Passage
from localmla.quant.staging import journal_of, new_folder, output_files, start_again
from localmla.quant.steps import Step, in_file_order, in_layer_order, weights_in
from localmla.quant.targets import Targets
from localmla.quant.writer import Shard, lay_out, write_index
from localmla.quant.written import Written
from localmla.reporting import Reporter
from localmla.sizes import GIB

_HASHING_THREADS = 4
_REPORTED_ERRORS = 5
_GPU_BYTES = 3 * GIB  # what must be free there, for the context and some pieces


def write_quantized(
    source: Source, wanted: Wanted, targets: Targets, out: Path, reporter: Reporter
) -> None:
    """If it is stopped, the same call goes on from there, to the same bytes."""
    if (file := source.checkpoint.tokenizer_folder).is_file():
        open_chat_source(file)  # a GGUF file's tokenizer is refused now, and not after the work
    with torch_threads(wanted.threads), new_folder(out, MANIFEST, reporter) as folder:
        run = _Run(source, wanted, targets, folder, *_schedule(source, wanted, targets, reporter))
        try:
            run.fill_shards(reporter)
        except DamagedError:
            start_again(folder)
            raise
        except torch.OutOfMemoryError:
            raise ResourceError(
                "The GPU ran out of memory. Close other programs that use it, or set "
                "CUDA_VISIBLE_DEVICES= to work on the CPU, and run the command again."
            ) from None
        run.finish()


def _schedule(
    source: Source, wanted: Wanted, targets: Targets, reporter: Reporter
) -> tuple[list[Step], list[Passage]]:
    """The steps, and the text that their matrices are fitted to, if they are."""
    checkpoint, formats = source.checkpoint, targets.formats
    steps = [] if wanted.calibrate or wanted.data_free else in_layer_order(checkpoint, formats)
    if steps:
        try:
            if any(format.ordered for format in formats.values()):
                raise ModelError("The result keeps matrices whose columns are reordered.")
            encoder = Encoder(checkpoint.tokenizer_folder)
            passages = built_in_passages(encoder, checkpoint.architecture, _has_trellis(targets))
            if _has_trellis(targets):
                passages += likely_openings(encoder, checkpoint.architecture)
            return steps, passages
        except ModelError as error:
            reporter.notice(f"Rounding without calibration, which is less exact. {error}")
    return in_file_order(checkpoint, formats), []


def _has_trellis(targets: Targets) -> bool:
    """Whether its rounding is so coarse, and so slow, that more text is worth the time."""
    return any(format.has_trellis for format in targets.formats.values())


class _Run:
    def __init__(
        self,
        source: Source,
        wanted: Wanted,
        targets: Targets,
        folder: Path,
        steps: list[Step],
        passages: list[Passage],
    ) -> None:
        self._steps, self._passages, self._settings = steps, passages, wanted.settings
        if passages:
            text = {BUILT_IN: text_sha256(longer=_has_trellis(targets))}
            self._settings = {**wanted.settings, "calibration": text}
        self._source, self._wanted, self._targets, self._folder = source, wanted, targets, folder
        self._checkpoint, self._formats = source.checkpoint, targets.formats
        self._shards = lay_out(folder, targets.formats, targets.repeats)
        self._shard_of = {entry: shard for shard in self._shards for entry in shard.entries}
        self._journal = self._resume()
        self._checksums: dict[Shard, Future[str]] = {}
        self._drafts: set[Entry] = set()  # written without data, for a walk to find their inputs
        unwritten = sum(shard.data_bytes for shard in self._shards) - written_bytes(folder)
        check_space((folder, unwritten - source.feed.spare_bytes(folder)))
        for shard in self._shards:
            shard.create()

    def _resume(self) -> Journal:
        work = json.dumps([self._source.identity, self._settings])
        identity = hashlib.sha256(work.encode())
        for shard in self._shards:
            identity.update(shard.header)
        if journal := Journal.read(journal_of(self._folder), identity.hexdigest()):
            return journal
        start_again(self._folder)
        return Journal(identity.hexdigest())

    def _forget_damaged(self, hashers: ThreadPoolExecutor, reporter: Reporter) -> None:
        """Or the manifest's checksums would vouch for what has gone bad since an earlier run."""
        journal, sound = self._journal, {}
        done = [entry for entry in self._formats if entry.name in journal.errors]
        with reporter.task("Checking earlier work", weights_in(done)) as advance:
            for entry, seal in zip(done, hashers.map(self._seal_of, done), strict=True):
                if seal == journal.seals.get(entry.name):
                    sound[entry.name] = journal.errors[entry.name]
                advance(math.prod(entry.shape))
        journal.errors = sound
        journal.calibrated &= len(sound) == len(self._formats)

    def _seal_of(self, entry: Entry) -> int:
        return self._journal.seal_of(entry.name, self._shard_of[entry].checksum(entry))

    def _note(self, entry: Entry, error: float) -> None:
        self._journal.errors[entry.name] = error
        self._journal.seals[entry.name] = self._seal_of(entry)

    def fill_shards(self, reporter: Reporter) -> None:
        with ThreadPoolExecutor(_HASHING_THREADS) as hashers:
            self._forget_damaged(hashers, reporter)
            self._round_all(hashers, reporter)
            if self._awaits_calibration:
                self._calibrate(reporter)
            self._hash_finished(self._shards, hashers)

    @property
    def _awaits_calibration(self) -> bool:
        return self._wanted.calibrate and not self._journal.calibrated

    def _round_all(self, hashers: ThreadPoolExecutor, reporter: Reporter) -> None:
        """A shard's checksum is known only at its end, when most of it has been rounded."""
        corrupt: set[str] = set()
        while True:
            try:
                try:
                    return self._round_pending(hashers, reporter)
                except ModelError:  # such as a NaN, which may be the download's fault
                    self._confirm_source()
                    raise
            except CorruptFile as fault:
                self._forget_made_from(fault.file)
                if fault.file in corrupt:
                    raise damaged_twice(fault.file) from None
                corrupt.add(fault.file)
                reporter.notice(f"{fault.file} does not match its checksum. Fetching it again.")

    def _round_pending(self, hashers: ThreadPoolExecutor, reporter: Reporter) -> None:
        feed, spans_of, journal = self._source.feed, self._checkpoint.spans_of, self._journal
        steps = list(self._pending_steps())
        reads = [list(map(spans_of, step.entries)) for step in steps]
        follower = functools.cache(self._follower)
        with (
            # The converter is left last, when the feed has woken its threads.
            Converter(_device(), self._wanted.threads) as converter,
            feed.supplying(reads, journal.source_checks),
            reporter.task("Quantizing", weights_in(self._formats)) as advance,
        ):
            advance(weights_in(self._formats) - sum(weights_in(step.entries) for step in steps))
            for number, step in enumerate(steps):
                for entry, error in self._round_step(step, converter, follower):
                    self._note(entry, error)
                    advance(math.prod(entry.shape))
                touched = {self._shard_of[entry] for entry in step.entries}
                journal.source_checks = feed.checks()
                self._commit(touched)
                feed.release(number)
                self._hash_finished(touched, hashers)
            feed.confirm()
        if journal.source_checks != feed.checks():
            journal.source_checks = feed.checks()
            self._commit(())

    def _round_step(
        self, step: Step, converter: Converter, follower: Callable[[], Follower]
    ) -> Iterator[tuple[Entry, float]]:
        def without_data() -> Iterator[tuple[Entry, float]]:
            return converter.map(lambda e: self._round(e, converter), step.entries, self._bytes)

        if step.layer is None:
            return without_data()
        parts = self._checkpoint, self._formats, converter
        if step.mlps:
            return LayerFit(*parts, *follower().at_mlps(step.layer)).round(step, self._put)
        self._drafts = {entry for entry, _ in without_data()}
        return MixerFit(*parts, follower().try_mixer(step.layer)).round(step, self._put)

    def _pending_steps(self) -> Iterator[Step]:
        """Matrices are fitted in whole steps, since a batch's size may change the last bits."""
        for step in self._steps:
            if missing := [entry for entry in step.entries if not self._is_written(entry)]:
                if step.is_fitted:
                    self._forget(step.entries)
                yield step if step.is_fitted else Step(missing)

    def _is_written(self, entry: Entry) -> bool:
        return entry.name in self._journal.errors

    def _follower(self) -> Follower:
        def is_there(entry: Entry) -> bool:
            return self._is_written(entry) or entry in self._drafts

        parts = self._checkpoint.architecture, self._formats, self._shards, is_there
        return Follower(functools.partial(Written, *parts), self._passages, self._wanted.threads)

    def _confirm_source(self) -> None:
        feed = self._source.feed
        with feed.supplying([], feed.checks()):
            feed.confirm()

    def _forget_made_from(self, file: str) -> None:
        """What was fitted after a damaged matrix has been fitted to damaged inputs."""
        journal, feed, spans_of = self._journal, self._source.feed, self._checkpoint.spans_of
        is_tainted = False
        for step in self._steps:
            made = [e for e in step.entries if any(span.file == file for span in spans_of(e))]
            self._forget(step.entries if is_tainted and step.is_fitted else made)
            is_tainted |= bool(made)
        journal.source_checks = {name: n for name, n in feed.checks().items() if name != file}
        self._commit(self._shards)
        feed.discard(file)

    def _forget(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._journal.errors.pop(entry.name, None)
            self._checksums.pop(self._shard_of[entry], None)

    def _round(self, entry: Entry, converter: Converter) -> tuple[Entry, float]:
        original, repeats = self._checkpoint.matrix(entry), self._targets.repeats
        if entry in repeats or entry in repeats.values():
            self._journal.digests[entry.name] = _digest(original)
        put = functools.partial(self._put, entry)
        return entry, converter.convert(entry, original, self._formats[entry], put)

    def _put(self, entry: Entry, piece: Matrix, first_row: int) -> None:
        self._shard_of[entry].write(entry, piece, first_row)

    def _bytes(self, entry: Entry) -> int:
        """While it is worked on. A reader may unpack it on the way."""
        return math.prod(entry.shape) + self._checkpoint.format(entry).stored_bytes(*entry.shape)

    def _calibrate(self, reporter: Reporter) -> None:
        """It writes over the data-free results that it can improve."""
        from localmla.quant.calibration import calibrate

        checkpoint, data = self._checkpoint, self._wanted.calibration_data
        threads = self._wanted.threads
        for entry, (matrix, error) in calibrate(checkpoint, self._formats, data, reporter, threads):
            self._shard_of[entry].write(entry, matrix)
            self._note(entry, error)
        self._journal.calibrated = True
        self._commit(self._shards)

    def _commit(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            flush(shard.path)
        self._journal.write(journal_of(self._folder))

    def _hash_finished(self, shards: Iterable[Shard], hashers: ThreadPoolExecutor) -> None:
        for shard in shards:
            finished = all(entry.name in self._journal.errors for entry in shard.entries)
            if finished and not self._awaits_calibration and shard not in self._checksums:
                self._checksums[shard] = hashers.submit(sha256, shard.path)

    def finish(self) -> None:
        folder, checkpoint = self._folder, self._checkpoint
        formats, shards = self._without_copies()
        # With those copies goes whatever a killed run has left of the steps below.
        delete(set(output_files(folder)) - {shard.path for shard in shards})
        write_index(shards, folder)
        quantization = quantization_config(formats)
        extras.write_config(self._config(), quantization, folder)
        extras.copy_chat_files(checkpoint.tokenizer_folder, checkpoint.folder, folder)
        origins = [origin for origin in (self._source.own_folder, checkpoint.folder) if origin]
        extras.copy_licences(origins, folder)
        terms, errors = extras.licence_terms(origins), self._journal.errors
        worst = sorted(errors, key=lambda name: (-errors[name], name))[:_REPORTED_ERRORS]
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            recipe=self._wanted.name(self._targets.scheme),
            source=self._source.repository,
            revision=self._source.revision,
            sha256={},
            base=self._source.base,
            licence=terms.get("license_name", terms.get("license")),
            settings=self._settings,
            kept_values=self._targets.kept_values,
            formats=format_table(formats),
            bits_per_weight=round(8 * sum(s.data_bytes for s in shards) / weights_in(formats), 2),
            largest_errors={name: round(errors[name], 5) for name in worst if errors[name]},
        )
        card = extras.model_card(manifest, checkpoint.architecture.family, terms)
        (folder / MODEL_CARD).write_text(card, "utf-8")
        known = {shard.path: self._checksums[shard].result() for shard in shards}
        checksums = {p.name: known.get(p) or sha256(p) for p in output_files(folder)}
        dataclasses.replace(manifest, sha256=checksums).write(folder)

    def _config(self) -> dict[str, Any]:
        """The source's, and so with any mark that it has."""
        config = dict(self._checkpoint.config.values)
        if self._wanted.calibrate:
            from localmla.quant.calibration import rescales_mlps

            if rescales_mlps(self._checkpoint, self._formats):
                config[BALANCED_MARK] = True
        return config

    def _without_copies(self) -> tuple[dict[Entry, Format], list[Shard]]:
        digests, repeats = self._journal.digests, self._targets.repeats.items()
        copies = {copy for copy, main in repeats if digests[copy.name] == digests[main.name]}
        formats = {entry: f for entry, f in self._formats.items() if entry not in copies}
        return formats, [shard for shard in self._shards if shard.entries[0] not in copies]


def _device() -> torch.device:
    if GpuFacts.gather().problem is None:
        with contextlib.suppress(RuntimeError):  # other programs have filled it
            if torch.cuda.mem_get_info()[0] > _GPU_BYTES:
                return torch.device("cuda")
    return torch.device("cpu")


def _digest(matrix: Matrix) -> str:
    digest = hashlib.sha256()
    for part in matrix.parts:
        if part is not None:
            digest.update(bytes_of(part))
    return digest.hexdigest()
