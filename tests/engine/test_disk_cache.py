"""Prefixes that outlive the engine which computed them."""

import contextlib
import errno
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch

import localmla
from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.cache.disk import copier, entries, transfers
from localmla.engine.cache.disk.identity import Stamp
from localmla.engine.cache.disk.store import Store, forget_chat
from localmla.engine.engine import Engine
from localmla.engine.offload.errors import StepLostError
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import disk_cache, start_engine
from localmla.reporting import Reporter
from tests.checkpoint.test_families import LONG_ROPE
from tests.support.cli import localmla_here
from tests.support.engines import eager_copy
from tests.support.mtp import Predicting
from tests.support.shapes import random_model
from tests.support.tiny import tiny, write_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
MLA = FIXTURES / "format-1"
TEXT = random.Random(0).choices(range(256), k=1200)
ASKED = Request(TEXT[:300], 8, Sampling(1.0, seed=1), logprobs=0)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"), tiny("qwen3-30b-a3b"))
    return folder


def started(folder, device="cpu", threads=1, context=2048, **options):
    stamp, options = Stamp.of(folder), Options(device, threads, context=context, **options)
    return contextlib.closing(start_engine(Checkpoint(folder), options, Reporter(), stamp))


def with_disk(runner, folder):
    return Engine(runner, disk=disk_cache(runner, Stamp.of(folder), Reporter()))


def tokens_of(events):
    return [(e.token_id, e.logprobs) for e in events if isinstance(e, localmla.Token)]


def scores_of(tokens):
    return [score.logprob for _, score in tokens]


def answer(engine, request):
    """How much was cached, and each token with its logprob."""
    *events, finished = engine.events(engine.submit(request))
    return finished.cached_tokens, tokens_of(events)


def once(folder, request=ASKED, **options):
    with started(folder, **options) as engine:
        return answer(engine, request)


def bits_of(engine, tokens):
    """Read from the caches themselves."""
    path, count = engine.scheduler.cache.tree.match(tokens)
    assert count == len(tokens)
    tables = [t for cache in engine.runner.model.storage.caches for t in (cache.rows, cache.scales)]
    pages = [node.page for node in path]
    own = (table[pages].transpose(1, 2).flatten(0, 1) for table in tables if table is not None)
    return torch.cat([each[:count].cpu().view(torch.uint8).flatten() for each in own])


@pytest.mark.parametrize("device", ["cpu", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
@pytest.mark.parametrize("attention", ["latent", "grouped"])
def test_a_restart_restores_every_bit_and_the_same_reply(
    attention, kv_cache, device, grouped, monkeypatch
):
    if device == "torch":  # the copies that a GPU makes
        monkeypatch.setattr(copier, "is_in_ram", lambda _: False)
    folder = MLA if attention == "latent" else grouped
    runs = []
    for _ in range(2):
        with started(folder, device.replace("torch", "cpu"), kv_cache=kv_cache) as engine:
            runs.append((*answer(engine, ASKED), bits_of(engine, TEXT[:299])))
    assert [cached for cached, *_ in runs] == [0, 299]
    assert runs[0][1] == runs[1][1] and torch.equal(runs[0][2], runs[1][2])


def test_the_mtp_layers_cache_is_restored_too_and_is_part_of_the_key(tmp_path):
    folder, runs = Predicting("v3").write(tmp_path / "model"), []
    for speculate in ("off", "mtp", "mtp"):
        with started(folder, speculate=speculate) as engine:
            runs.append((*answer(engine, ASKED), bits_of(engine, TEXT[:299])))
    assert [cached for cached, *_ in runs] == [0, 0, 299] and len(runs[0][2]) < len(runs[1][2])
    assert runs[1][1] == runs[2][1] and torch.equal(runs[1][2], runs[2][2])


@pytest.mark.gpu
def test_pages_that_held_experts_are_restored():
    source, prompt = random_model("v2-lite", 4), TEXT * 12
    options, runs = Options("cuda", vram="2GiB", context=16384, keeps_history=False), []
    for _ in range(2):
        with contextlib.closing(start_engine(source, options, Reporter(), Stamp.of(MLA))) as engine:
            assert engine.plan.lends_pages
            answer(engine, Request(TEXT[:9], 60))
            runs.append((answer(engine, Request(prompt, 60))[0], bits_of(engine, prompt[:-1])))
    assert runs[1][0] == len(prompt) - 1 and torch.equal(runs[0][1], runs[1][1])


def test_the_disk_goes_on_from_what_ram_holds_and_the_reply_is_saved_too(grouped):
    _, reply = once(grouped)
    follow_up = Request([*TEXT[:300], *(token for token, _ in reply), 1, 2], 5)
    with started(grouped) as engine:
        answer(engine, Request([*TEXT[:100], 260], 1))
        cached, tokens = answer(engine, follow_up)
    Store().clear()
    assert cached == 307 and once(grouped, follow_up) == (0, tokens)


@pytest.mark.parametrize("seed", range(4))
def test_crowded_and_cancelled_sequences_restore_and_save_only_their_own_rows(grouped, seed):
    """The cache is so small that pages are evicted and sequences are preempted."""
    chance = random.Random(seed)
    options = Options("cpu", 1, context=704, max_sequences=3, shares_context=True)
    plain = start_engine(Checkpoint(grouped), options, Reporter())
    prompts = [[n % 2, *TEXT[: chance.randint(290, 319)], n] for n in range(4)]
    requests = [Request(prompt, chance.randint(1, 50), logprobs=0) for prompt in prompts]
    expected = [scores_of(answer(plain, request)[1]) for request in requests]
    for restart in range(2):
        engine = with_disk(eager_copy(plain.runner, runs_ahead=bool(seed % 2)), grouped)
        doomed, *sequences = map(engine.submit, requests)
        for _ in range(chance.randint(0, 6)):
            engine.step()
        engine.cancel(doomed)
        for sequence, own in zip(sequences, expected[1:], strict=True):
            assert scores_of(tokens_of(engine.events(sequence))) == pytest.approx(own, abs=1e-3)
        while engine.has_transfers:
            engine.step()
        assert engine.load().used_pages == 0
        assert not restart or any(
            sequence.cached_tokens == len(sequence.request.prompt) - 1 for sequence in sequences
        )
        engine.close()


def test_a_page_that_is_evicted_before_its_turn_is_not_saved(grouped, monkeypatch):
    claim, go = Store.claim, threading.Event()
    monkeypatch.setattr(Store, "claim", lambda *arguments: go.wait() and claim(*arguments))
    with started(grouped, context=384) as engine:
        _, reply = answer(engine, ASKED)
        answer(engine, Request(TEXT[900:1100], 1))
        go.set()
    cached, again = once(grouped, context=384)
    assert cached == 2 * PAGE_TOKENS
    assert scores_of(again) == pytest.approx(scores_of(reply), abs=1e-3)


def test_other_weights_or_settings_find_nothing(grouped, tmp_path):
    folder = shutil.copytree(grouped, tmp_path / "model")
    once(folder)
    (folder / "notes.txt").write_text("This changes nothing.")
    assert once(folder, threads=2, context=512)[0] == 299
    assert once(folder, kv_cache="fp8")[0] == 0
    for name in ("config.json", "model.safetensors"):
        path, before = folder / name, (folder / name).stat()
        data = bytearray(path.read_bytes())
        data[-4 if name.startswith("model") else 1] ^= 7  # a weight's low bits; \n becomes \r
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert [once(folder)[0] for _ in range(2)] == [0, 299]


def test_weights_that_change_while_they_load_are_not_cached(grouped, tmp_path):
    stamp = Stamp.of(folder := shutil.copytree(grouped, tmp_path / "model"))
    engine = start_engine(Checkpoint(folder), Options("cpu", 1, context=64), Reporter())
    os.utime(folder / "model.safetensors", (0, 0))
    assert disk_cache(engine.runner, stamp, Reporter()) is None


def test_a_context_that_changes_the_rotations_changes_the_key(tmp_path):
    scaling = {**LONG_ROPE, "original_max_position_embeddings": 512}
    write_model(tmp_path / "model", tiny("minicpm3", rope_scaling=scaling))
    assert [once(tmp_path / "model", context=n)[0] for n in (512, 400, 513)] == [0, 299, 0]


def test_damaged_pages_are_computed_again(grouped):
    _, reply = once(grouped)
    for path in Store().folder.glob("*.page"):
        path.write_bytes(path.read_bytes()[:-2] + b"\xff\x7f")
    assert [once(grouped) for _ in range(2)] == [(0, reply), (299, reply)]


@pytest.mark.parametrize("trouble", ["full", "no folder", "settings"])
def test_a_disk_in_trouble_fails_no_reply_and_is_told_once(
    trouble, grouped, home, monkeypatch, caplog
):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr(entries, "write_rows", fill)
    else:
        home.mkdir()
        (home / ("cache" if trouble == "no folder" else "prefix-cache.json")).touch()
    with started(grouped) as engine:
        replies = [answer(engine, Request(TEXT[n : n + 300], 3))[1] for n in range(3)]
    assert list(map(len, replies)) == [3, 3, 3] and Store().usage().tokens == 0
    [notice] = caplog.messages
    assert "`localmla cache off`" in notice


def test_a_stuck_read_holds_up_no_other_sequence_and_is_given_up(grouped, monkeypatch):
    _, reply = once(grouped)
    go = threading.Event()
    monkeypatch.setattr(Store, "read", lambda *_: go.wait() and None)
    try:
        with started(grouped, max_sequences=2) as engine:
            stuck = engine.submit(ASKED)
            assert len(answer(engine, Request([1, 2], 20))[1]) == 20 and not stuck.reported
            monkeypatch.setattr(transfers, "TIMEOUT_S", 0)
            list(engine.events(stuck))
            assert stuck.output == [token for token, _ in reply]
    finally:
        go.set()


def test_a_sequence_that_gives_way_while_it_is_restored_starts_again_in_its_new_pages(
    grouped, monkeypatch
):
    _, reply = once(grouped)
    read, go = Store.read, threading.Event()
    monkeypatch.setattr(Store, "read", lambda *arguments: go.wait() and read(*arguments))
    with started(grouped) as engine:
        sequence, scheduler = engine.submit(ASKED), engine.scheduler
        engine.step()
        scheduler.remove(sequence)
        scheduler.cache.tree.take_page()
        scheduler.add(sequence)
        go.set()
        assert tokens_of(engine.events(sequence)) == reply and sequence.cached_tokens == 299


def test_a_step_that_is_tried_again_lends_no_restored_page_to_experts(grouped):
    with started(grouped, max_sequences=2) as plain:
        _, reply = answer(plain, ASKED)
        runner = eager_copy(plain.runner, runs_ahead=True)

    def lend_the_rest(pages):
        for cache in runner.model.storage.caches:
            cache.rows[pages:] = torch.nan

    def lose():
        raise StepLostError("lost")

    def launch(step, plain_launch=runner.launch):
        lend_the_rest(step.page_extent)
        return plain_launch(step)

    runner.reclaim_pages = lend_the_rest
    with contextlib.closing(with_disk(runner, grouped)) as engine:
        engine.submit(Request([1], 1))
        runner.launch = lambda _: lose
        engine.step()
        runner.launch, sequence = launch, engine.submit(ASKED)
        engine.scheduler._admit_waiting()
        while engine.scheduler.running[sequence].is_restoring:  # all before the loss is seen
            engine.scheduler.cache.advance_transfers(is_idle=True)
        list(engine.events(sequence))
        assert sequence.cached_tokens == 299 and sequence.output == [token for token, _ in reply]


def test_copies_that_wait_for_the_disk_are_bounded(grouped, monkeypatch):
    add, take, go, taken = Store.add, copier.Copier.read_page, threading.Event(), []
    monkeypatch.setattr(Store, "add", lambda *arguments: go.wait() and add(*arguments))
    monkeypatch.setattr(copier.Copier, "read_page", lambda *own: taken.append(own) or take(*own))
    with started(grouped) as engine:
        page_bytes = PAGE_TOKENS * copier.Copier(engine.runner.model.storage).token_bytes
        monkeypatch.setattr(transfers, "UNWRITTEN_BYTES", 3 * page_bytes)
        answer(engine, Request(TEXT, 1))
        while len(taken) < 3:
            engine.step()
        for _ in range(20):
            engine.step()
        go.set()
        assert len(taken) == 3
    assert Store().usage().tokens == len(TEXT)


def test_an_interruption_loses_only_what_was_not_saved_yet(grouped, monkeypatch):
    with started(grouped) as engine:
        sequence = engine.submit(Request(TEXT[:300], 1500))
        while Store().usage().tokens < 256:
            engine.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.runner, "launch", interrupt)
            engine.step()
        assert sequence.ended and answer(engine, ASKED)[0] == 256


def interrupt(_):
    raise KeyboardInterrupt


def test_a_chat_that_is_deleted_in_mid_reply_leaves_only_what_others_use(grouped):
    once(grouped, Request(TEXT[:256], 1, chat_id="kept"))
    with started(grouped) as engine:
        sequence = engine.submit(Request(TEXT[:600], 1400, chat_id="deleted"))
        while Store().usage().tokens <= 256:
            engine.step()
        forget_chat("deleted")
        assert not sequence.ended
    assert Store().usage().tokens == 256


def test_run_uses_it_and_short_prompts_and_python_do_not(tiny_original):
    def run(text):
        arguments = ("--max-tokens", 9, "--temperature", 1, "--seed", 1, "--threads", 1, "--json")
        return localmla_here("run", tiny_original, text, "--context", 512, *arguments).json()

    run("Short")
    with localmla.load(tiny_original, threads=1, context=512) as model:
        list(model.chat([{"role": "user", "content": "Long " * 60}], max_tokens=1))
    assert not Store().folder.exists()
    first, second = run("Long " * 60), run("Long " * 60)
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, second["prompt_tokens"] - 1)
    assert first["text"] == second["text"]


def test_format_1_is_still_read_and_holds_what_the_kernels_compute(home, monkeypatch):
    """If only the rows differ, raise `FORMAT_VERSION`."""
    monkeypatch.setattr(
        Stamp, "of", lambda folder, base=None: Stamp(folder, [("fixture", 1, 2, 3, 4)])
    )
    _, computed = once(MLA)
    shutil.rmtree(home)
    shutil.copytree(FIXTURES / "prefixes-1", home)
    cached, restored = once(MLA)
    assert cached == 100 and Store().settings.limit_bytes == 10**6
    assert scores_of(restored) == pytest.approx(scores_of(computed), abs=0.05)


def test_a_restart_resumes_a_window_from_its_snapshot(tmp_path):
    write_model(folder := tmp_path / "model", tiny("mixtral", sliding_window=70))
    request = Request(TEXT[:700], 8, logprobs=0, branch_points=[400])
    edited = Request([*TEXT[:500], 260], 8, logprobs=0)
    with started(folder, context=8192) as engine:
        assert engine.takes_snapshots
        (_, reply), (_, other_reply) = (answer(engine, r) for r in (request, edited))
    assert once(folder, request, context=8192) == (640, reply)
    assert once(folder, edited, context=8192) == (448, other_reply)
    Store().clear()
    _, whole = once(folder, request, context=1024)  # in so short a context, all pages are kept
    assert scores_of(reply) == pytest.approx(scores_of(whole), abs=1e-4)
