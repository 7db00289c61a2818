"""Writes a checkpoint again in a recipe's formats, in the order in which its bytes arrive."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from localmla.chat.source import open_chat_source
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    MODEL_CARD,
    Manifest,
    format_table,
)
from localmla.checkpoint.packings.bits import bytes_of
from localmla.checkpoint.shards import DamagedError, Span
from localmla.errors import ModelError, ResourceError
from localmla.files import check_space, delete, flush, sha256, written_bytes
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.platform.gpu_check import GpuFacts
from localmla.quant import extras
from localmla.quant.compressed import quantization_config
from localmla.quant.convert import Converter
from localmla.quant.job import CorruptFile, Source, Wanted, damaged_twice, main_span
from localmla.quant.journal import Journal
from localmla.quant.staging import journal_of, new_folder, output_files, start_again
from localmla.quant.targets import Targets
from localmla.quant.writer import Shard, lay_out, write_index
from localmla.reporting import Reporter
from localmla.sizes import GIB

_BATCH_WEIGHTS = 2**29  # the most work that a kill undoes. Their source stays on disk meanwhile
_HASHING_THREADS = 4
_REPORTED_ERRORS = 5
_GPU_BYTES = 2 * GIB  # what must be free there, for the context and some pieces


def write_quantized(
    source: Source, wanted: Wanted, targets: Targets, out: Path, reporter: Reporter
) -> None:
    """If it is stopped, the same call goes on from there, to the same bytes."""
    if (file := source.checkpoint.tokenizer_folder).is_file():
        open_chat_source(file)  # a GGUF file's tokenizer is refused now, and not after the work
    with new_folder(out, MANIFEST, reporter) as folder:
        run = _Run(source, wanted, targets, folder)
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


class _Run:
    def __init__(self, source: Source, wanted: Wanted, targets: Targets, folder: Path) -> None:
        self._source, self._wanted, self._targets, self._folder = source, wanted, targets, folder
        self._checkpoint, self._formats = source.checkpoint, targets.formats
        self._shards = lay_out(folder, targets.formats, targets.repeats)
        self._shard_of = {entry: shard for shard in self._shards for entry in shard.entries}
        self._journal = self._resume()
        self._checksums: dict[Shard, Future[str]] = {}
        unwritten = sum(shard.data_bytes for shard in self._shards) - written_bytes(folder)
        check_space((folder, unwritten - source.feed.spare_bytes(folder)))
        for shard in self._shards:
            shard.create()

    def _resume(self) -> Journal:
        work = json.dumps([self._source.identity, self._wanted.settings])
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
        with reporter.task("Checking earlier work", _weights(done)) as advance:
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
                with Converter(_device()) as converter:
                    self._calibrate(converter, reporter)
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
        pending = {e: main_span(spans_of(e)) for e in self._formats if e.name not in journal.errors}
        batches = list(_batches(pending))
        reads = [list(map(spans_of, batch)) for batch in batches]
        with (
            Converter(_device()) as converter,  # left last, when the feed has woken its threads
            feed.supplying(reads, journal.source_checks),
            reporter.task("Quantizing", _weights(self._formats)) as advance,
        ):
            advance(_weights(self._formats) - _weights(pending))
            for number, batch in enumerate(batches):
                rounded = converter.map(lambda e: self._round(e, converter), batch, self._bytes)
                for entry, _ in zip(batch, rounded, strict=True):
                    advance(math.prod(entry.shape))
                touched = {self._shard_of[entry] for entry in batch}
                journal.source_checks = feed.checks()
                self._commit(touched)
                feed.release(number)
                self._hash_finished(touched, hashers)
            feed.confirm()
        if journal.source_checks != feed.checks():
            journal.source_checks = feed.checks()
            self._commit(())

    def _confirm_source(self) -> None:
        feed = self._source.feed
        with feed.supplying([], feed.checks()):
            feed.confirm()

    def _forget_made_from(self, file: str) -> None:
        journal, feed = self._journal, self._source.feed
        for entry in self._formats:
            if any(span.file == file for span in self._checkpoint.spans_of(entry)):
                journal.errors.pop(entry.name, None)
                self._checksums.pop(self._shard_of[entry], None)
        journal.source_checks = {name: n for name, n in feed.checks().items() if name != file}
        self._commit(self._shards)
        feed.discard(file)

    def _round(self, entry: Entry, converter: Converter) -> None:
        original, repeats = self._checkpoint.matrix(entry), self._targets.repeats
        if entry in repeats or entry in repeats.values():
            self._journal.digests[entry.name] = _digest(original)
        put = functools.partial(self._shard_of[entry].write, entry)
        self._note(entry, converter.convert(entry, original, self._formats[entry], put))

    def _bytes(self, entry: Entry) -> int:
        """While it is worked on. A reader may unpack it on the way."""
        return math.prod(entry.shape) + self._checkpoint.format(entry).stored_bytes(*entry.shape)

    def _calibrate(self, converter: Converter, reporter: Reporter) -> None:
        """It writes over the data-free results that it can improve."""
        from localmla.quant.calibration import calibrate

        checkpoint, data = self._checkpoint, self._wanted.calibration_data
        for entry, matrix in calibrate(checkpoint, self._formats, data, reporter):
            self._shard_of[entry].write(entry, matrix)
            self._note(entry, converter.error(checkpoint.matrix(entry), matrix))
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
        extras.write_config(checkpoint.config.values, quantization, folder)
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
            settings=self._wanted.settings,
            kept_values=self._targets.kept_values,
            formats=format_table(formats),
            bits_per_weight=round(8 * sum(s.data_bytes for s in shards) / _weights(formats), 2),
            largest_errors={name: round(errors[name], 5) for name in worst if errors[name]},
        )
        card = extras.model_card(manifest, checkpoint.architecture.family, terms)
        (folder / MODEL_CARD).write_text(card, "utf-8")
        known = {shard.path: self._checksums[shard].result() for shard in shards}
        checksums = {p.name: known.get(p) or sha256(p) for p in output_files(folder)}
        dataclasses.replace(manifest, sha256=checksums).write(folder)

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


def _weights(entries: Iterable[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def _batches(places: Mapping[Entry, Span]) -> Iterator[list[Entry]]:
    """In the order of the source's bytes. The end of a file ends a batch."""
    in_order = sorted(places, key=places.__getitem__)
    for _, entries in itertools.groupby(in_order, lambda entry: places[entry].file):
        batch: list[Entry] = []
        weights = 0
        for entry in entries:
            batch.append(entry)
            if (weights := weights + math.prod(entry.shape)) >= _BATCH_WEIGHTS:
                yield batch
                batch, weights = [], 0
        if batch:
            yield batch


def _digest(matrix: Matrix) -> str:
    digest = hashlib.sha256()
    for part in matrix.parts:
        if part is not None:
            digest.update(bytes_of(part))
    return digest.hexdigest()
