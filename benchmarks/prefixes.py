"""The wait for a long chat's first token after a restart, with the prefix cache and without.

python -m benchmarks.prefixes [MODEL] [--tokens N] [--repeats N]

Each start is a new process. The cache is in a temporary home, so yours is left alone.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from localmla import Token
from localmla.api.writing import events_of
from localmla.chat.messages import read_messages
from localmla.chat.processor import ChatProcessor
from localmla.chat.request import GenerationRequest
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.cache.disk.identity import Stamp
from localmla.engine.cache.disk.settings import CacheSettings
from localmla.engine.cache.disk.store import Store
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.files import flush, home
from localmla.reporting import Reporter
from localmla.store.install import installed_folder

SOURCE = Path(argparse.__file__).read_text()  # any long text
REPLY_TOKENS = 32


class Start(NamedTuple):
    first_token_s: float
    closing_s: float
    prompt_tokens: int
    cached_tokens: int
    reply: str
    digest: str


def chat_of(folder: Path, tokens: int) -> list[dict]:
    """Turns of pasted code, until there are so many tokens."""
    processor, messages = ChatProcessor(folder, Checkpoint(folder).architecture), []
    for start in range(0, len(SOURCE), 400):
        messages.append({"role": "user", "content": f"Read on:\n{SOURCE[start : start + 400]}"})
        if len(processor.tokenize(GenerationRequest(messages=read_messages(messages)))) >= tokens:
            return messages
        messages.append({"role": "assistant", "content": "I have read it."})
    raise SystemExit("There is not so much text. Choose fewer --tokens.")


def digest_of(engine: Engine, tokens: list[int]) -> str:
    """Of these tokens' rows, as the kernels find them."""
    path, count = engine.scheduler.cache.tree.match(tokens)
    assert count == len(tokens)
    digest, pages = hashlib.sha256(), [node.page for node in path]
    for cache in engine.runner.model.storage.caches:
        rows = cache.rows[pages].transpose(1, 2).flatten(0, 1)[:count]
        digest.update(rows.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def answer(folder: Path, messages: list[dict], compared: int) -> Start:
    """As `run` does. The digest is of the `compared` first tokens."""
    stamp = Stamp.of(folder)
    with contextlib.closing(
        start_engine(Checkpoint(folder), Options(), Reporter(), stamp)
    ) as engine:
        processor = ChatProcessor(folder, engine.architecture, {"temperature": 0})
        start_s, times_s, events = time.perf_counter(), [], []
        request = GenerationRequest(messages=read_messages(messages), max_tokens=REPLY_TOKENS)
        generation = processor.prepare(request)
        for event in events_of(engine, generation):
            events.append(event)
            if isinstance(event, Token):
                times_s.append(time.perf_counter() - start_s)
        digest = digest_of(engine, generation.engine_request.prompt[:compared])
        start_s = time.perf_counter()
    closing_s, last = time.perf_counter() - start_s, events[-1]
    reply = "".join(event.text for event in events)
    return Start(times_s[0], closing_s, last.prompt_tokens, last.cached_tokens, reply, digest)


def in_new_process(*arguments) -> Start:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(answer, *arguments).result()


def drop_from_ram(folder: Path) -> None:
    """As a reboot would."""
    for path in folder.iterdir():
        flush(path)
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder: Path, tokens: int, repeats: int) -> dict[str, list[Start]]:
    store, messages, starts = Store(), chat_of(folder, tokens), defaultdict(list)
    for _ in range(repeats):
        store.clear()
        CacheSettings(enabled=False).write(store.settings_file)
        starts["Off"].append(in_new_process(folder, messages, tokens))
        CacheSettings().write(store.settings_file)
        starts["Cleared"].append(saved := in_new_process(folder, messages, tokens))
        history = [*messages, {"role": "assistant", "content": saved.reply}]
        for case, question in (
            ("Restored", "What does this code do?"),
            ("Restored, from outside the system's file cache", "How would you test it?"),
        ):
            if case != "Restored":
                drop_from_ram(store.folder)
            found = in_new_process(
                folder, [*history, {"role": "user", "content": question}], tokens
            )
            if found.cached_tokens < tokens or found.digest != saved.digest:
                raise SystemExit(f"The restored cache is not the saved one: {found}, {saved}")
            starts[case].append(found)
    print(f"Every restored cache was the saved one, bit for bit. On disk: {store.usage()}\n")
    return starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-moe-1b")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder = installed_folder(arguments.model)
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as temporary:  # /tmp may be in RAM
        os.environ["LOCALMLA_HOME"] = temporary
        starts = measure(folder, arguments.tokens, arguments.repeats)
    cleared_s = statistics.median(start.first_token_s for start in starts["Cleared"])
    print("| Cache | Prompt | Cached | First token | Range | Sooner | Closing |")
    for case, own in starts.items():
        times_s = sorted(start.first_token_s for start in own)
        median_s = statistics.median(times_s)
        print(
            f"| {case} | {own[0].prompt_tokens} | {own[0].cached_tokens} | {median_s:.2f} s | "
            f"{times_s[0]:.2f} to {times_s[-1]:.2f} | {cleared_s / median_s:.1f} times | "
            f"{max(start.closing_s for start in own):.2f} s |"
        )


if __name__ == "__main__":
    main()
