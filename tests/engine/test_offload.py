"""Experts outside VRAM: the pool, and every way in which they are served."""

import contextlib
import dataclasses
import itertools
import json
import random
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.engine import startup
from localmla.engine.cache.pages import PagedCache
from localmla.engine.engine import Engine
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.loading import Loader
from localmla.engine.offload import history, prefill
from localmla.engine.offload.balance import Balance
from localmla.engine.offload.errors import StepLostError
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.mailbox import Mailbox
from localmla.engine.offload.manager import OffloadManager
from localmla.engine.offload.pool import ExpertPool, ExpertSlot, slots_in
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request
from localmla.engine.runner.assembly import Weights, cpu_runner, gpu_parts
from localmla.engine.runner.cuda_graphs import CudaGraphExecutor
from localmla.engine.runner.runner import Runner
from localmla.engine.runner.warm_up import warm_up
from localmla.formats.format import Format
from localmla.platform.allocation import PAGE_BYTES, Arena
from localmla.quant.random_weights import RandomWeights
from localmla.quant.recipe import recipe_format
from localmla.reporting import Reporter
from tests.support.backends import triton_backend
from tests.support.compare import error
from tests.support.cuda import FakeCuda, skip_kernel, some_cuda
from tests.support.engines import answers, tokens_of
from tests.support.interrupts import interrupted_at
from tests.support.tiny import tiny

CPU = torch.device("cpu")
PLAN = Plan(256, 4, 64, "bfloat16", 0, 6, "cached", expert_slots=3, ring_slots=4)


def source(**changes):
    """Its two MoE layers' experts differ in size."""
    architecture = parse_architecture(Settings(tiny("v2-lite", **changes), "tiny"))

    def format_of(entry):
        wider = entry.role == "expert" and ".layers.2." in entry.name
        return Format("int8", 32) if wider else recipe_format(architecture, entry)

    return RandomWeights(architecture, format_of)


def decoder_with(resident, device):
    arenas = Arena(2**20, device), Arena(2**20, CPU, PAGE_BYTES)
    return Loader(source(moe_intermediate_size=64), *arenas, resident).load(4096, 1, lambda: None)


def test_a_prompts_quiet_experts_go_to_the_cpu_until_both_sides_end_together():
    balance = Balance(10**6)
    balance.cpu_s = balance.pcie_s = 1.0
    on_cpu, streamed = balance.divide(np.array([500, 1, 0, 1, 300, 1, 400]))
    assert (on_cpu.tolist(), streamed.tolist()) == ([1, 3, 5], [0, 4, 6])
    for _ in range(50):
        balance.note_cpu(30, 10)
    assert balance.pcie_share == pytest.approx(0.75, abs=0.01)


class LendingPool:
    """A pool with one slot of its own, and some in a cache of eight pages."""

    def __init__(self, decoder):
        self._in_ram = [layer.offloaded for layer in decoder.layers[1:]]
        nbytes, spec = self._in_ram[1].memory.shape[1], decoder.layers[0].spec.mixer
        self._cache = PagedCache.create(spec.caches[0], 8, "bfloat16", CPU)
        lent = slots_in(self._cache, nbytes)[::4]
        self._slots = [ExpertSlot(torch.empty(nbytes, dtype=torch.uint8)), *lent]
        addresses = np.zeros((2, 12), np.int64)
        addresses[:, 0] = 1  # resident
        self.pool = ExpertPool(self._in_ram, addresses, self._slots, FakeCuda())

    def step(self, favourite, pages):
        pool, by_address = self.pool, {slot.memory.data_ptr(): slot.memory for slot in self._slots}
        pool.policy.observe(np.eye(12)[favourite].reshape(2, 6) * 100, 64)
        pool.yield_pages(pages)
        pool.review()
        self._cache.rows[:pages] = 1
        for layer, expert in pool.table[:, 1:6].nonzero().tolist():
            copy = by_address[int(pool.table[layer, 1 + expert])]
            original = self._in_ram[layer].memory[expert]
            assert torch.equal(copy[: len(original)], original)

    def check_every_slot_is_used(self):
        self.pool.yield_pages(1)
        for _ in range(2):
            self.pool.review()
            self.pool.settle()
        assert self.pool.in_vram.sum() == 2 + len(self._slots) > 4


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(1, 8)), max_size=30))
def test_the_table_leads_to_the_right_bytes_and_never_into_a_page_in_use(steps):
    lending = LendingPool(decoder_with(1, CPU))
    for favourite, pages in steps:
        lending.step(favourite, pages)
    lending.check_every_slot_is_used()


def test_the_pool_recovers_from_ctrl_c_at_any_line():
    decoder = decoder_with(1, CPU)
    for line in itertools.count():
        lending = LendingPool(decoder)
        lending.step(1, 1)
        with interrupted_at(line, "offload/pool.py") as caught:
            lending.step(11, 6)
        if not caught:
            break
        lending.pool.recover()
        for favourite, pages in ((2, 6), (3, 1), (4, 1), (5, 8)):
            lending.step(favourite, pages)
        lending.check_every_slot_is_used()
    assert line > 40


def offloaded(resident=0, cuda=None, **options):
    gpu, device, _ = triton_backend()
    decoder = decoder_with(resident, device)
    host = HostExperts(decoder, CpuKernels(2))
    return gpu, OffloadManager(
        decoder, [], gpu.device, cuda or some_cuda(), host, PLAN, Options(**options), Reporter()
    )


def check_layers(gpu, offload, spill, tokens):
    whole = decoder_with(6, gpu.torch_device)
    for layer in (1, 2):
        x = torch.randn(tokens, 64, device=gpu.torch_device) * 0.1
        weights, experts = torch.rand(tokens, 6, device=gpu.torch_device).topk(3)
        routing, expected = Routing(experts.int(), weights), x.clone()
        block = offload.decoder.layers[layer].feed_forward
        gpu.add_feed_forward(x, block, spill.start(layer, x, routing))
        spill.finish(layer, x)
        ReferenceKernels(rounds=True).add_feed_forward(
            expected, whole.layers[layer].feed_forward, routing
        )
        assert error(x, expected) < 0.03


@pytest.mark.parametrize(("resident", "share"), [(0, 0.0), (1, 0.7)])
def test_decode_serves_each_pick_once_through_the_mailbox(resident, share):
    gpu, offload = offloaded(resident, pcie_share=share)
    for tokens in (1, 2):
        offload.decode.announce(tokens)
        check_layers(gpu, offload, offload.decode, tokens)
    offload.decode.rebalance()
    offload._cuda.synchronize()
    totals = offload.decode.totals()
    assert totals.cpu_picks > 0 and (totals.pcie_picks > 0) == (share > 0)
    assert (totals.cpu_picks % 1 > 0) == (share > 0)  # one was shared


def test_the_gpu_forecasts_the_next_layers_misses_and_counts_none_as_used():
    gpu, offload = offloaded(resident=1, pcie_share=0.0)
    first, following = offload.decoder.layers[1:]
    x = torch.randn(1, 64, device=gpu.torch_device)
    routing = Routing(x.new_tensor([[0, 1, 2]], dtype=torch.int32), x.new_ones(1, 3))
    offload.decode.start(1, x, routing)
    offload.close()
    assert not first.router.usage.any() and not following.router.usage.any()
    batch = Batch((), routing.experts[0, :1], *[None] * 4)
    likely = ReferenceKernels().route(x, following.feed_forward.norm, following.router, batch)
    expected = [-1 if offload.pool.in_vram[1, own] else own for own in likely.experts[0].tolist()]
    assert offload.decode.mailbox.forecast.tolist() == expected != [-1] * 3


@pytest.mark.parametrize("threads", [1, 3])
def test_no_forecast_changes_a_bit_of_the_answer(threads):
    weights = source(hidden_size=544, moe_intermediate_size=416)
    arenas = Arena(2**24, CPU), Arena(2**24, CPU, PAGE_BYTES)
    host = HostExperts(Loader(weights, *arenas, 0).load(4096, 1, lambda: None), CpuKernels(threads))
    box, chance = Mailbox(weights.architecture, host, None, FakeCuda(), 1), random.Random(0)

    def picks(experts):  # some are the GPU's, and some shared with it
        return torch.tensor(
            [chance.choice([-1, e, e, e + (chance.randrange(13) << 16)]) for e in experts]
        )

    for _ in range(60):
        box.forecast[:] = picks(chance.choices(range(6), k=3))
        first = box.expect(1, range(2))
        for ticket, block in enumerate(host.blocks.values(), first):
            box.inputs.normal_()
            box.routing.experts[:], box.routing.weights[:] = picks(chance.sample(range(6), 3)), 0.3
            expected = torch.zeros_like(box.inputs)
            host.kernels.add_feed_forward_of(expected, box.inputs, block, box.routing)
            box.posted[0] = ticket
            while box.last_answered != ticket:
                time.sleep(0.001)
            assert torch.equal(box.outputs, expected)
    box.close()
    _, served, foreseen = box.served()
    assert 0 < foreseen < served


def refusing_pins(cuda, _):
    return mock.patch.object(cuda, "pin", lambda _: None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real quota cannot be set")
@pytest.mark.parametrize("layers_that_fit", [0, 1])
def test_a_quota_on_pinning_leaves_room_for_all_that_must_be_pinned(
    layers_that_fit, monkeypatch, caplog
):
    monkeypatch.setattr("localmla.engine.offload.manager.STEP_BUFFER_BYTES", 5000)
    _, unlimited = offloaded(cuda=(plenty := FakeCuda(quota_bytes=2**30)))
    first, second = (layer.memory.nbytes for layer in unlimited.pool.in_ram)
    mailboxes = 2**30 - plenty.free_bytes - first - second
    ring = PLAN.ring_slots * unlimited.pool.slot_bytes
    cuda = FakeCuda(quota_bytes=mailboxes + ring + 5000 + layers_that_fit * first)
    _, offload = offloaded(cuda=cuda)
    assert (offload.pool.addresses[:, -1] != 0).sum() == layers_that_fit
    assert cuda.free_bytes == 5000 and "refused to pin" in caplog.text
    offload.close()


def reply_after_a_time_out(gpu):
    """The second step's mailbox times out. Returns the events, and where each launch started."""
    cuda, decoder = some_cuda(), decoder_with(0, gpu.torch_device)
    plan = dataclasses.replace(PLAN, max_sequences=1)
    host, options = HostExperts(decoder, CpuKernels(1)), Options(keeps_history=False)
    eager, offload = gpu_parts(Weights(decoder), plan, gpu, cuda, host, options, Reporter())
    warm_up(eager, gpu.device, plan, offload, Reporter())
    runner = Runner(plan, eager, CudaGraphExecutor(eager, cuda, plan, offload), offload)
    launch, launches = runner.launch, []

    def time_out_once(step):
        launches.append(step.scheduled[0].start)
        pending = launch(step)
        cuda.synchronize()
        offload.decode.mailbox.timed_out |= len(launches) == 2
        return pending

    runner.launch = time_out_once
    with contextlib.closing(Engine(runner)) as engine:
        return answers(engine, Request([5], 2, logprobs=0))[0], launches


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test runs the kernels too")
def test_the_steps_in_flight_at_a_time_out_are_launched_again(monkeypatch):
    gpu = triton_backend().kernels
    monkeypatch.setattr(gpu.device, "launch", skip_kernel)
    events, launches = reply_after_a_time_out(gpu)
    assert launches == [0, 1, 0, 1] and tokens_of(events) == [7, 7]


@pytest.mark.gpu
def test_a_time_out_changes_no_token():
    found, launches = reply_after_a_time_out(triton_backend().kernels)
    on_cpu = Engine(cpu_runner(Weights(decoder_with(6, CPU)), PLAN, CpuKernels(1)))
    [expected] = answers(on_cpu, Request([5], 2, logprobs=0))
    assert launches == [0, 1, 0, 1] and tokens_of(found) == tokens_of(expected)
    assert found[-2].logprobs.logprob == pytest.approx(expected[-2].logprobs.logprob, abs=0.05)


@pytest.mark.parametrize("pinning", ["works", "fails"])
def test_a_prompt_streams_some_experts_and_leaves_others_to_the_cpu(pinning, monkeypatch, caplog):
    cuda = some_cuda()
    if pinning == "fails":
        monkeypatch.setattr("localmla.engine.offload.manager.keeping_headroom", refusing_pins)
    gpu, offload = offloaded(cuda=cuda)
    offload.prefill.balance.cpu_s = offload.prefill.balance.pcie_s
    check_layers(gpu, offload, offload.prefill, 9)
    offload.close()
    assert offload.report().cpu_s > 0 and offload.prefill.streamed_experts > 0
    assert ("refused to pin" in caplog.text) == (pinning == "fails") and "VRAM" not in caplog.text


def test_experts_that_are_sent_ahead_of_the_router_are_served_once():
    gpu, offload = offloaded()
    balance, sent = offload.prefill.balance, []
    balance.cpu_s = balance.pcie_s = 1.0
    offload.prefill.finish = lambda *a, finish=offload.prefill.finish: (
        sent.append(offload.prefill._sent_ahead.tolist()),
        finish(*a),
    )
    offload.pool.policy.counts[1, 4] = 5
    check_layers(gpu, offload, offload.prefill, 9)
    offload.close()
    assert sent == [[4], []]


def test_a_long_prompt_streams_every_missing_expert(monkeypatch):
    monkeypatch.setattr(prefill, "_TOKENS_TO_STREAM_ALL", 2)
    gpu, offload = offloaded(resident=1)
    check_layers(gpu, offload, offload.prefill, 6)
    offload.close()
    assert (offload.report().cpu_s, offload.prefill.streamed_experts) == (
        0,
        2 * 5 - PLAN.expert_slots,
    )


@pytest.mark.parametrize("resident", [0, 1])
def test_on_a_slow_bus_the_cpu_takes_a_long_prompts_quiet_experts_and_only_their_rows(
    resident, monkeypatch
):
    monkeypatch.setattr(prefill, "_TOKENS_OF_A_LONG_CHUNK", 2)
    monkeypatch.setitem(globals(), "PLAN", dataclasses.replace(PLAN, expert_slots=0, ring_slots=2))
    gpu, offload = offloaded(resident)
    collect, balance, rows = offload.prefill.mailbox.collect, offload.prefill.balance, []
    offload.prefill.mailbox.collect = lambda *given: rows.append(len(given[2])) or collect(*given)
    balance.cpu_s = balance.pcie_s = 1.0
    monkeypatch.setattr(balance, "note_pcie", lambda *_: None)
    torch.manual_seed(0)
    check_layers(gpu, offload, offload.prefill, 21)
    offload.close()
    assert len(rows) == 2 and 0 < min(rows) <= max(rows) < 21
    assert 2 * 2 <= offload.prefill.streamed_experts < 2 * (6 - resident)


def test_the_next_start_is_warm(home):
    _, first = offloaded()
    first.after_step(np.array([[[5, 4, -1], [3, -1, -1]]] * 9), first.pool.in_vram)
    assert (first.report().hit_rate, first.report().uses.sum()) == (0, 27)
    first.close()
    _, second = offloaded()
    second.close()
    assert np.argwhere(second.pool.in_vram).tolist() == [[0, 4], [0, 5], [1, 3]]
    next(home.glob("cache/*/*.npy")).write_text("damaged")
    _, third = offloaded()
    third.close()
    assert third.pool.in_vram[:, 0].all()


def test_counts_with_a_damaged_header_cost_only_a_cold_start(tmp_path):
    history.save_counts(path := tmp_path / "counts.npy", np.ones((2, 6)))
    path.write_bytes(path.read_bytes().replace(b"}", b"|"))  # one bit
    history.load_counts(path, counts := np.zeros((2, 6)))
    assert not counts.any()


def test_steps_turn_patient_after_a_time_out_and_for_longer_if_it_recurs():
    _, offload = offloaded()

    def patient_steps_after(calm_steps):
        for _ in range(calm_steps):
            offload.before_step(0)
        offload.decode.mailbox.timed_out.fill_(1)
        with pytest.raises(StepLostError):
            offload.after_step(np.zeros((1, 2, 3), int), offload.in_vram)
        steps = iter(lambda: offload.before_step(0) or offload.is_patient, False)
        return sum(steps)

    assert list(map(patient_steps_after, (0, 1, 5, 100))) == [2, 4, 8, 2]
    offload.close()


@pytest.mark.gpu
def test_a_wait_that_nobody_answers_ends():
    gpu, offload = offloaded()
    for _ in range(2):  # never announced; the second wait ends at once
        offload.decode.finish(2, torch.zeros(1, 64, device=gpu.torch_device))
    offload._cuda.synchronize()
    with pytest.raises(StepLostError, match="no answer"):
        offload._check_answers()
    offload._check_answers()


@pytest.mark.parametrize(
    "placement",
    [{"mode": "torch", "resident_experts": 3, "ram_experts": ram} for ram in (2, 21)],
)
def test_experts_on_disk_or_in_ram_change_no_logit(placement, monkeypatch):
    monkeypatch.setattr(startup, "_GPU", CPU)
    monkeypatch.setattr(startup, "gpu_kernels", lambda _: CpuKernels(1))
    weights = source(n_routed_experts=24)
    sizes, plain = (
        Footprint.of(weights.architecture, weights.format),
        Plan(64, 1, 64, "bfloat16", 0),
    )

    def logits(**changes):
        plan = dataclasses.replace(plain, **changes)
        runner = startup.load_runner(weights, sizes, plan, Options(), Reporter())
        return Engine(runner).logits(list(range(40)), 30)

    assert error(logits(**placement), logits(resident_experts=24)) < 0.002


def test_the_thread_pool_under_thread_sanitizer(tmp_path):
    native = Path(startup.__file__).parent / "kernels/cpu/native"
    sources = Path(__file__).with_name("pool_stress.cpp"), native / "pool.cpp"
    build = ["c++", "-std=c++17", "-O1", "-fsanitize=thread", f"-I{native}", *sources]
    if subprocess.run([*build, "-o", tmp_path / "stress"]).returncode:
        pytest.skip("this compiler has no ThreadSanitizer")
    # Its runtime cannot cope with the address randomisation of newer kernels.
    done = subprocess.run(["setarch", "-R", tmp_path / "stress"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"rounds": 600, "failures_seen": 6}


def test_idle_threads_sleep_and_a_closed_model_lets_them_go():
    def threads_after_loading():
        _, offload = offloaded()
        offload.host.kernels.read_memory(torch.ones(2**20, dtype=torch.int64))
        return offload, {thread.id for thread in psutil.Process().threads()}

    threads_after_loading()[0].close()  # torch starts threads of its own, once
    before = {thread.id for thread in psutil.Process().threads()}
    offload, after = threads_after_loading()
    stats = [Path(f"/proc/self/task/{number}/stat") for number in after - before]
    for _ in range(100):
        if states := {s.read_text().rpartition(") ")[2][0] for s in stats if s.exists()} - {"S"}:
            time.sleep(0.1)
    assert len(stats) >= 2 and not states
    offload.close()
    del offload
    assert not any(stat.exists() for stat in stats)
