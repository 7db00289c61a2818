"""A GPU whose experts come from VRAM, RAM and disk."""

import contextlib
import dataclasses
import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from localmla.engine import startup
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.loading import Loader
from localmla.engine.offload import prefill
from localmla.engine.offload.expert_files import ExpertFiles
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.manager import OffloadManager
from localmla.engine.offload.ram_cache import RamCache
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request
from localmla.errors import ModelError
from localmla.platform.allocation import Arena
from localmla.reporting import Reporter
from tests.support.backends import triton_backend
from tests.support.compare import error
from tests.support.cuda import some_cuda
from tests.support.disk import CPU, EXPERTS, write_model
from tests.support.engines import TEXT
from tests.support.interrupts import interrupted_at
from tests.support.shapes import random_model

PLAN = Plan(256, 4, 64, "bfloat16", 0, mode="cached", expert_slots=9, ring_slots=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiers") / "model", n_shared_experts=None)


@pytest.fixture(autouse=True)
def quick_waves(monkeypatch):
    """Prompts of 9 tokens count as long. With no GPU, the C++ kernels run the ring's waves."""
    monkeypatch.setattr(prefill, "_TOKENS_OF_A_LONG_CHUNK", 1)
    if torch.cuda.is_available():
        return
    kernels = CpuKernels(1)

    def add_experts(_, residual, x, block, experts, routing):
        block = dataclasses.replace(
            block, dense=None, experts=dataclasses.replace(experts, cached=None)
        )
        kernels.add_feed_forward_of(residual, x, block, routing)

    monkeypatch.setattr(
        prefill, "rowwise", SimpleNamespace(to_operands=lambda _, x, *__: x.clone())
    )
    monkeypatch.setattr(prefill, "grouped_moe", SimpleNamespace(add_experts=add_experts))


class Tiers:
    def __init__(self, source, slots, plan=PLAN, **options):
        self.gpu, self.device, _ = triton_backend()
        self.whole, bare = (
            Loader(source, Arena(2**22, device), Arena(0, CPU), resident, 0).load(
                256, 1, lambda: None
            )
            for device, resident in ((CPU, EXPERTS), (self.device, plan.resident_experts))
        )
        self.cache = RamCache(source, plan.resident_experts, slots, self.device)
        decoder = self.cache.serving(bare, as_resident=False)
        host, options = HostExperts(decoder, CpuKernels(2), self.cache), Options(**options)
        self.offload = OffloadManager(
            decoder, [], self.gpu.device, some_cuda(), host, plan, options, Reporter()
        )

    def step(self, tokens, is_decode):
        """Checks each layer against the reference, on picks that no forecast knows."""
        offload, results = self.offload, []
        offloader = offload.decode if is_decode else offload.prefill
        offload.before_step(0)
        if is_decode:
            offload.decode.announce(tokens)
        for layer in (1, 2, 3):
            x = torch.randn(tokens, 64, device=self.device) * 1e-3  # so the MLPs make the result
            weights, experts = torch.rand(tokens, EXPERTS, device=self.device).topk(3)
            routing, before = Routing(experts.int(), weights), x.clone()
            block = offload.decoder.layers[layer].feed_forward
            self.gpu.add_feed_forward(x, block, offloader.start(layer, x, routing))
            offloader.finish(layer, x)
            results.append((x, before, self.whole.layers[layer].feed_forward, routing))
        picks = torch.stack([routing.experts for *_, routing in results], 1).cpu().numpy()
        offload.after_step(picks, offload.in_vram)
        for found, before, block, (experts, weights) in results:
            expected, routing = before.cpu(), Routing(experts.cpu(), weights.cpu())
            ReferenceKernels(rounds=True).add_feed_forward(expected, block, routing)
            assert error(found.cpu(), expected) < 0.03

    def close(self):
        self.offload.close()


def test_vram_and_ram_start_with_different_experts(model):
    with contextlib.closing(Tiers(model, 2)) as tiers:
        in_vram, in_ram = tiers.offload.in_vram, tiers.cache.present.reshape(3, EXPERTS)
    assert in_vram.sum(1).tolist() == [3, 3, 3] and in_ram.sum(1).tolist() == [2, 2, 2]
    assert not (in_vram & in_ram).any()


@pytest.mark.parametrize(("slots", "pin_limit"), [(1, None), (14, None), (14, "500KiB")])
def test_every_pick_is_served_once_from_wherever_it_is(model, slots, pin_limit, monkeypatch):
    if pin_limit:
        monkeypatch.setenv("LOCALMLA_PIN_LIMIT", pin_limit)
    steps = [(1, True), (6, False), (9, False), (2, True), (1, False)]
    rounds = [steps] * 20  # races need a real GPU
    is_plain = slots > 1 and not pin_limit
    if not torch.cuda.is_available():  # where decode's kernels take a second a layer
        rounds = [steps] * is_plain + [[step for step in steps if step[0] > 2]] * 3
    with contextlib.closing(Tiers(model, slots, pcie_share=0.6)) as tiers:
        offload, loaded_bytes = tiers.offload, tiers.cache.bytes_read
        for tokens, is_decode in itertools.chain(*rounds):
            offload.prefill.balance.cpu_s = offload.prefill.balance.pcie_s
            tiers.step(tokens, is_decode)
        offload.decode.rebalance()
        some_cuda().synchronize()
        assert offload.report().disk_bytes > loaded_bytes and offload.prefill.streamed_experts
        assert offload.decode.totals().pcie_picks > 0 or not is_plain


def test_with_no_slot_in_ram_the_disk_serves_all_but_the_resident_experts(model):
    plan = dataclasses.replace(PLAN, resident_experts=10, expert_slots=0)
    with contextlib.closing(Tiers(model, 0, plan)) as tiers:
        for tokens, is_decode in (1, True), (6, False), (9, False):
            tiers.step(tokens, is_decode)
        assert tiers.offload.in_vram.sum(1).tolist() == [10] * 3 and tiers.offload.report().hits


def test_a_prompt_recovers_from_ctrl_c_at_any_line(model):
    with contextlib.closing(Tiers(model, 1)) as tiers:
        for line in range(0, 10**4, 97):
            with interrupted_at(line, "engine/offload/") as caught:
                tiers.step(6 + line % 2 * 3, is_decode=False)
            tiers.offload.recover()
            if not caught:
                break
            tiers.step(9, is_decode=False)
    assert line > 500


@pytest.mark.parametrize(("tokens", "is_decode"), [(1, True), (6, False), (9, False)])
def test_a_file_that_goes_missing_is_an_error_and_may_come_back(model, tokens, is_decode):
    [path] = (Path(file.path) for file in model.files.values())
    with contextlib.closing(Tiers(model, 1)) as tiers:
        moved = path.rename(path.with_suffix(".moved"))
        try:
            with pytest.raises(ModelError, match=r"model\.safetensors, which has been deleted"):
                tiers.step(tokens, is_decode)
        finally:
            moved.rename(path)
        tiers.offload.recover()
        tiers.step(tokens, is_decode)


@pytest.mark.parametrize("comes_true", [False, True])
def test_the_forecast_starts_reads_only_once_it_has_come_true(model, comes_true):
    """The test plays the GPU. It posts picks in the first layer, and forecasts the second's."""
    with contextlib.closing(Tiers(model, 4)) as tiers:
        box, cache, chance = tiers.offload.decode.mailbox, tiers.cache, np.random.default_rng(0)

        def absent():
            return chance.choice(np.flatnonzero(~cache.present[EXPERTS : 2 * EXPERTS]))

        def post(ticket, pick):
            box.routing.experts[0] = torch.tensor([pick, -1, -1])
            box.posted[0] = ticket
            while box.last_answered != ticket:
                time.sleep(1e-4)

        for _ in range(30):
            first = box.expect(1, range(2))
            box.forecast[0], box.forecast_ticket[0] = (likely := absent()), first
            post(first, -1)
            post(first + 1, likely if comes_true else -1)
        first, before = box.expect(1, range(2)), cache.bytes_read
        box.forecast[0], box.forecast_ticket[0] = (likely := absent()), first
        post(first, -1)
        deadline_s = time.monotonic() + (60 if comes_true else 0.1)
        while not cache.present[EXPERTS + likely] and time.monotonic() < deadline_s:
            time.sleep(1e-3)
        assert (cache.bytes_read > before) == comes_true


def slow_reply(source, delay_s, monkeypatch):
    """A reply's logits, and whether a wait timed out, if decode's first reads take so long."""
    footprint, delays_s, convert = (
        Footprint.of(source.architecture, source.format),
        [],
        ExpertFiles.convert,
    )

    def convert_slowly(*arguments):
        time.sleep(delays_s.pop() if delays_s else 0)
        return convert(*arguments)

    monkeypatch.setattr(ExpertFiles, "convert", convert_slowly)
    plan = dataclasses.replace(PLAN, max_sequences=1, ram_experts=2)
    options = Options(threads=2, keeps_history=False)
    runner = startup.load_runner(source, footprint, plan, options, Reporter())
    with contextlib.closing(Engine(runner)) as engine:
        sequence = engine.submit(Request(TEXT[:9], 12, forced_tokens=TEXT[9:21], keep_logits=True))
        while not sequence.output:
            engine.step()
        delays_s += [delay_s] * 16
        list(engine.events(sequence))
        return torch.cat(sequence.logits), runner.offload.patience.time_outs > 0


@pytest.mark.gpu
def test_a_disk_that_outlasts_the_gpus_wait_changes_no_logit(monkeypatch):
    source = random_model("v2-lite", 3, n_routed_experts=EXPERTS, vocab_size=512)
    expected, _ = slow_reply(source, 0, monkeypatch)
    found, has_timed_out = slow_reply(source, 1.5, monkeypatch)
    assert has_timed_out and error(found, expected) < 0.03
