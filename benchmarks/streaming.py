"""The disk, RAM and time that `localmla pull` takes, from a hub on loopback that invents shards.

python -m benchmarks.streaming [--shape v2-lite] [--layers 27] [--shard-gb 8.6]
    [--connection-mb-s 10] [--checkout FOLDER] [FLAGS OF PULL]

`--checkout` measures the localmla in another folder, such as an older commit.
It fails if a bound is passed.
"""

import argparse
import hashlib
import json
import math
import re
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import psutil
import torch

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.settings import Settings
from localmla.files import folder_bytes, written_bytes
from tests.support.cli import command, environment
from tests.support.hub import REPOSITORY, Files, Hub
from tests.support.published import SHAPES, cut
from tests.support.tiny import write_json, write_tokenizer

CHUNK_BYTES = 2**18
SPARE_DISK_BYTES, SPARE_RAM_BYTES = 6e9, 2e9  # beyond the result, and beyond the largest tensor


def bytes_of(entry: Entry) -> int:
    return 2 * math.prod(entry.shape)


def name_of(entry: Entry) -> str:
    return entry.name if entry.role == "vector" else f"{entry.name}.weight"


class InventedShards(Files):
    """The small files lie in the folder. A shard is a header, and then bf16 noise."""

    def __init__(self, folder: Path, entries: list[Entry], shard_bytes: float) -> None:
        super().__init__(folder)
        self.noise = memoryview((torch.randn(2**24) * 0.02).bfloat16().view(torch.uint8).numpy())
        groups: list[list[Entry]] = [[]]
        for entry in entries:
            if groups[-1] and sum(map(bytes_of, groups[-1])) + bytes_of(entry) > shard_bytes:
                groups.append([])
            groups[-1].append(entry)
        self.shards = {f"model-{n:05}.safetensors": group for n, group in enumerate(groups, 1)}
        self.headers = {name: self._header(group) for name, group in self.shards.items()}
        places = {name_of(e): name for name, group in self.shards.items() for e in group}
        write_json(folder / "model.safetensors.index.json", {"weight_map": places})
        self.checksums = {name: self._checksum(name) for name in self.shards}

    @staticmethod
    def _header(entries: list[Entry]) -> bytes:
        table, start = {}, 0
        for entry in entries:
            span = [start, start := start + bytes_of(entry)]
            table[name_of(entry)] = {"dtype": "BF16", "shape": entry.shape, "data_offsets": span}
        text = json.dumps(table).encode()
        return len(text).to_bytes(8, "little") + text

    def _checksum(self, name: str) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(name, 0, self.size(name)):
            digest.update(chunk)
        return digest.hexdigest()

    def names(self):
        return [*super().names(), *self.shards]

    def size(self, name):
        if name not in self.shards:
            return super().size(name)
        return len(self.headers[name]) + sum(map(bytes_of, self.shards[name]))

    def checksum(self, name):
        return self.checksums.get(name) or super().checksum(name)

    def chunks(self, name, start, stop):
        if name not in self.shards:
            yield from super().chunks(name, start, stop)
            return
        header = self.headers[name]
        yield header[start:stop]
        position, shift = max(start, len(header)), 2 * zlib.crc32(name.encode()) - len(header)
        while position < stop:
            rest = self.noise[(position + shift) % len(self.noise) :]
            chunk = rest[: min(CHUNK_BYTES, stop - position)]
            position += len(chunk)
            yield chunk


def watch(process: subprocess.Popen, home: Path) -> tuple[int, int, float]:
    """The peaks of disk bytes and resident bytes, and the CPU seconds."""
    disk = resident = 0
    while True:
        disk = max(disk, written_bytes(home))
        # The kernel's own high-water mark, which no sampling can miss.
        status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"VmHWM:\s*(\d+) kB", status):
            resident = 1024 * int(match[1])
        times = psutil.Process(process.pid).cpu_times()
        if process.poll() is not None:
            return disk, resident, times.user + times.system
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="v2-lite")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--shard-gb", type=float, default=8.6)
    parser.add_argument("--connection-mb-s", type=float)
    parser.add_argument("--checkout", type=Path)
    arguments, flags = parser.parse_known_args()
    config = cut(arguments.shape, arguments.layers or SHAPES[arguments.shape]["num_hidden_layers"])
    entries = list(Inventory(parse_architecture(Settings(config, arguments.shape))))
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "repository")).mkdir()
        write_json(folder / "config.json", config)
        write_tokenizer(folder)
        files, home = InventedShards(folder, entries, arguments.shard_gb * 1e9), Path(name, "home")
        with Hub(folder, Path(name, "cache")) as hub:
            hub.repositories[REPOSITORY.lower()] = files
            hub.bytes_per_s = arguments.connection_mb_s and arguments.connection_mb_s * 1e6
            start_s = time.perf_counter()
            process = subprocess.Popen(
                command("pull", REPOSITORY, "--yes", *flags),
                env=environment(home, **hub.variables),
                cwd=arguments.checkout,
            )
            disk, resident, cpu_s = watch(process, home)
            elapsed_s = time.perf_counter() - start_s
        if process.returncode:
            raise SystemExit(process.returncode)
        result, sizes = folder_bytes(home), sorted(map(files.size, files.shards))
    most_disk = result + SPARE_DISK_BYTES
    most_ram = max(map(bytes_of, entries)) + SPARE_RAM_BYTES
    print(f"| Source | {sum(sizes) / 1e9:.1f} GB in {len(sizes)} shards |")
    print(f"| Received | {hub.sent_bytes / 1e9:.1f} GB in {hub.requests} requests |")
    print(f"| Result | {result / 1e9:.2f} GB |")
    print(f"| Most disk | {disk / 1e9:.2f} GB, of {most_disk / 1e9:.2f} allowed |")
    print(f"| Most RAM | {resident / 1e9:.2f} GB, of {most_ram / 1e9:.2f} allowed |")
    print(f"| Time | {elapsed_s:.0f} s, and {cpu_s:.0f} s of CPU |")
    if disk > most_disk or resident > most_ram:
        raise SystemExit("A bound is passed.")


if __name__ == "__main__":
    main()
