"""The cache of experts in RAM: its reads, its slots, and the CPU's kernels on it."""

import contextlib
import mmap
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.weights import FeedForward, Mlps, Routing
from localmla.engine.model.bulk import read_in_bulk
from localmla.engine.offload.expert_files import ExpertFiles
from localmla.engine.offload.ram_cache import RamCache
from localmla.engine.request import Request
from localmla.formats.blocks import BLOCKS
from localmla.formats.format import FP8, INT2, INT3, NF4, W8A8, Format
from localmla.platform import disk
from tests.support.disk import (
    CPU,
    EXPERTS,
    INT4,
    INT8,
    cpu_engine,
    holds_expert,
    loaded_experts,
    write_model,
)
from tests.support.engines import TEXT, answers, tokens_of
from tests.support.gguf_cases import FIXTURES
from tests.support.gguf_files import random_model

MXFP4, NVFP4 = map(Format.of_blocks, ("mxfp4", "nvfp4"))
ORDERED = Format("int4", 32, "float16", zeros=True, ordered=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("ram-cache") / "model")


def opened(source, slots):
    return contextlib.closing(RamCache(source, 0, slots, CPU))


def check_every_expert(source, is_converted):
    with contextlib.closing(ExpertFiles(source)) as files:
        assert files.needs_conversion == is_converted
    with opened(source, 1) as cache:
        for layer, experts in enumerate(loaded_experts(source)):
            for number in range(len(experts.slots)):
                [address] = cache.wait(loan := cache.borrow(layer, np.array([number])))
                assert holds_expert(address, experts, number), (layer, number)
                cache.give_back(loan)
            check_bulk(source, layer, experts, is_converted)


def check_bulk(source, layer, experts, is_converted):
    """Start-up takes the same readers, here for all experts but the first."""
    every = Inventory(source.architecture).experts(source.architecture.moe_layers[layer])
    held, memory = range(1, len(every)), torch.zeros_like(experts.memory[1:])
    mlps = Mlps.over(memory, experts.layouts, (None, *range(len(held))), CPU)
    if read_in_bulk(source, every, held, mlps):
        assert all(holds_expert(mlps.addresses[number], experts, number) for number in held)
    else:
        assert is_converted


@pytest.mark.parametrize("read_bytes", [1000, disk.READ_BYTES])
def test_a_folders_experts_are_read_as_they_are_loaded(read_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "READ_BYTES", read_bytes)
    formats = INT4, Format("int8", 64, "float16"), W8A8, FP8, MXFP4, Format("bfloat16"), INT3, INT2
    sizes = {"n_routed_experts": 3, "moe_intermediate_size": 128}
    check_every_expert(write_model(tmp_path / "plain", formats, **sizes), is_converted=False)
    check_every_expert(write_model(tmp_path / "nf4", [NF4], **sizes), is_converted=False)
    check_every_expert(
        write_model(tmp_path / "other", [ORDERED, NVFP4, INT4], **sizes), is_converted=True
    )


@pytest.mark.parametrize("first", range(0, len(BLOCKS) - 1, 6))
def test_each_of_ggmls_types_is_dealt_as_it_is_loaded(first, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "READ_BYTES", 5000)
    elements = [name for name in BLOCKS if name != "nvfp4"][first:]
    contents = random_model(lambda name: elements.pop(0) if "_exps" in name else "q8_0")
    check_every_expert(Checkpoint(contents.write(tmp_path / "a.gguf", parts=2)), is_converted=False)


@pytest.mark.parametrize("element", ["float16", "bfloat16", "float32"])
def test_a_gguf_files_floats_need_no_conversion(element, tmp_path):
    contents = random_model(lambda name: element if "_exps" in name else "q8_0", width=64)
    check_every_expert(Checkpoint(contents.write(tmp_path / "a.gguf")), is_converted=False)


def test_loading_a_layer_opens_only_the_files_that_hold_it(tmp_path):
    """Eight threads that each opened 160 shards would pass the usual limit of 1,024."""
    source = Checkpoint(random_model(width=64).write(tmp_path / "a.gguf", parts=9))
    experts, every = loaded_experts(source)[0], Inventory(source.architecture).experts(0)
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opens:
        assert read_in_bulk(source, every, range(len(every)), experts)
    assert 1 <= opens.call_count <= 3 < len(source.files)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda path: path.stem)
def test_each_familys_gguf_file_gives_the_same_logits_from_disk(path):
    if not (source := Checkpoint(path)).architecture.moe_layers:
        pytest.skip("it has no experts")
    tokens = [token % source.architecture.vocabulary for token in TEXT[:12]]
    with contextlib.closing(cpu_engine(source, 1)) as engine:
        assert torch.equal(engine.logits(tokens, 9), cpu_engine(source).logits(tokens, 9))


@pytest.mark.parametrize("slots", [0, 2, 20])
def test_replies_are_the_same_to_the_bit_however_few_the_slots(model, slots):
    def outputs(engine):
        with contextlib.closing(engine):
            requests = [Request(TEXT[n : 9 * n], 12) for n in (1, 2, 5)]
            return engine.logits(TEXT[:90], 70), list(map(tokens_of, answers(engine, *requests)))

    (logits, replies), (expected, expected_replies) = map(
        outputs, (cpu_engine(model, slots), cpu_engine(model))
    )
    assert torch.equal(logits, expected) and replies == expected_replies


def test_ram_comes_to_hold_the_experts_in_use(model):
    def bytes_for_a_reply():
        before = engine.runner.expert_report().disk_bytes
        answers(engine, Request([7], 4, forced_tokens=[7] * 4))
        return engine.runner.expert_report().disk_bytes - before

    with contextlib.closing(cpu_engine(model, 8)) as engine:
        assert bytes_for_a_reply() > 0 and bytes_for_a_reply() == 0


def test_a_prompt_does_not_evict_the_experts_of_its_later_layers(tmp_path):
    source = write_model(tmp_path / "model", [INT4] * 8)
    expert_bytes = loaded_experts(source)[0].layouts.slot_bytes
    with contextlib.closing(cpu_engine(source, 16)) as engine:
        before = engine.runner.expert_report().disk_bytes
        answers(engine, Request(TEXT[:60], 1))
        reads = (engine.runner.expert_report().disk_bytes - before) / expert_bytes
    assert 40 < reads < 1.4 * 8 * (EXPERTS - 16)


@pytest.mark.parametrize("seed", range(4))
def test_threads_that_borrow_and_compute_at_random_always_find_the_right_weights(model, seed):
    """One plays a prompt's uploads and the pool, and two play the mailboxes' servers."""
    loaded, kernels, slots = loaded_experts(model), CpuKernels(2), (0, 1, 5, 15)[seed]

    def borrow(chance):
        loans = []
        for _ in range(300):
            layer, count = chance.randrange(3), chance.randint(0, cache.loan_limit // 4)
            numbers = np.array(sorted(chance.sample(range(EXPERTS), count)), int)
            if chance.random() < 0.3:
                loans.append((layer, numbers, cache.borrow_present(numbers + layer * EXPERTS)))
            else:
                loans.append((layer, numbers, cache.borrow(layer, numbers)))
            cache.rank(np.random.rand(3, EXPERTS), np.random.rand(3, EXPERTS) < 0.2)
            while len(loans) > chance.randrange(4):
                layer, numbers, loan = loans.pop(chance.randrange(len(loans)))
                for number, slot, at in zip(numbers, loan.slots, cache.wait(loan), strict=True):
                    assert slot < 0 or holds_expert(at, loaded[layer], number)
                cache.give_back(loan)
        cache.forget_loans()

    def compute(chance):
        for _ in range(300):
            layer, tokens = chance.randrange(3), chance.choice([1, 1, 3, 20])
            picks = [chance.sample(range(EXPERTS), 3) for _ in range(tokens)]
            routing = Routing(torch.tensor(picks, dtype=torch.int32), torch.rand(tokens, 3))
            x, found, expected = torch.randn(tokens, 64), *torch.zeros(2, tokens, 64)
            for out, experts in ((found, cache.layers[layer]), (expected, loaded[layer])):
                block = FeedForward(None, "silu", 1.0, None, experts)
                kernels.add_feed_forward_of(out, x, block, routing)
            assert torch.equal(found, expected) and found.any()

    with opened(model, slots) as cache, ThreadPoolExecutor(3) as pool:
        roles = enumerate((borrow, compute, compute), 3 * seed)
        for done in [pool.submit(role, random.Random(number)) for number, role in roles]:
            done.result()
        # No slot has been lost or is still held, so the best experts take all of them.
        cache.rank(merits := np.random.default_rng(seed).random(cache.shape), merits < 0)
        cache.fill()
        present = cache.present.reshape(cache.shape)
        for layers in (slice(0, 2), slice(2, 3)):  # each of one size
            best = np.sort(merits[layers].ravel())[::-1][: slots * len(merits[layers])]
            assert sorted(merits[layers][present[layers]], reverse=True) == best.tolist()
        for layer, number in np.argwhere(present):
            assert holds_expert(cache.layers[layer].addresses[number], loaded[layer], number)


@pytest.mark.parametrize("formats", [[INT8], [ORDERED]], ids=["read", "converted"])
@pytest.mark.parametrize("is_direct", [True, False])
def test_reading_leaves_the_page_cache_as_it_was(formats, is_direct, tmp_path, monkeypatch):
    source = write_model(tmp_path / "model", formats, moe_intermediate_size=1024)
    [file] = source.files.values()
    subprocess.run(["sync", file.path], check=True)
    if subprocess.check_output(["stat", "-fc%T", file.path], text=True).strip() == "tmpfs":
        pytest.skip("this file system is the page cache")
    if not is_direct:
        monkeypatch.delattr("os.O_DIRECT")
    with opened(source, EXPERTS) as cache:
        cache.fill()
        assert cache.present.all() and cache.bytes_read > file.nbytes / 2
    cached = subprocess.check_output(["fincore", "-bnro", "RES", file.path])
    assert int(cached) <= 16 * mmap.PAGESIZE < file.nbytes / 20
