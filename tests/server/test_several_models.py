"""Which models stay loaded together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.reporting import Reporter
from localmla.server.names import Model
from localmla.server.newcomers import NewChatModel, NewRetriever, serving_options
from localmla.server.placing import Placer
from localmla.server.room import NoRoomError, Tenant, choose
from localmla.sizes import GIB, MIB
from localmla.store.runnable import Runnable
from localmla.worker import Worker
from tests.server.support import held, until, who
from tests.server.test_changing_models import install
from tests.support.published import SHAPES
from tests.support.shapes import formats

pytestmark = pytest.mark.xdist_group("port")


def loaded(port):
    return [entry["name"].removesuffix(":latest") for entry in port.json("/api/ps")["models"]]


def test_the_model_that_was_used_longest_ago_goes_first(serve, home):
    install(home, "three")
    port = serve(holds=2)
    for name in ("one", "two", "one", "three"):
        assert who(port, name) == name
    assert loaded(port) == ["three", "one"] and len(port.workers) == 3


def test_a_model_at_work_stays_and_holds_up_no_other(serve, home):
    install(home, "three")
    first = held(port := serve(holds=2))
    with ThreadPoolExecutor(1) as clients:
        reply = clients.submit(who, port, "one")
        until(lambda: first.open_asks)
        assert [who(port, name) for name in ("two", "three")] == ["two", "three"]
        assert loaded(port) == ["one", "three"] and port.sequences("running") == 1
        first.holds = False
    assert reply.result() == "one"


def test_a_model_that_has_died_is_loaded_again_beside_the_other(serve):
    port = serve(holds=2)
    who(port, "one"), who(port, "two")
    port.workers[0].alive = False
    assert loaded(port) == ["two"] and who(port, "one") == "one"
    assert loaded(port) == ["one", "two"]


class Machine:
    """Published shapes in int4, placed by the real planner."""

    def __init__(self, vram_gib, ram_gib):
        self.total, self.tenants, self.plans = (
            Budget(vram_gib and vram_gib * GIB, ram_gib * GIB),
            [],
            {},
        )

    def load(self, shape, name, is_for_chat=False, may_borrow=True):
        architecture = parse_architecture(Settings(SHAPES[shape], shape))
        footprint = Footprint.of(architecture, formats(architecture, "int4"))
        newcomer, size = NewChatModel(footprint, Options(), self.total), footprint.weight_bytes
        flags = {"may_borrow": may_borrow, "is_for_chat": is_for_chat}
        evicted, options, _ = choose(newcomer, size, self.tenants, self.total, **flags)
        budget = self.total
        if options:
            budget = Budget(options.vram, options.ram)
        options = options or serving_options(Options(), bool(budget.vram_bytes))
        self.plans[name] = plan = make_plan(footprint, budget, PlanRequest.of(options, footprint))
        held_bytes = min(plan.ram_bytes, size + GIB)
        self.tenants = [each for each in self.tenants if each not in evicted]
        self.tenants.append(Tenant(name, size, plan.ram_bytes, held_bytes, plan.vram_bytes))
        return [each.name for each in self.tenants]


LARGE, SMALL = "qwen3-30b-a3b", "granite"


def test_a_small_model_runs_on_the_cpu_beside_one_that_fills_the_card():
    machine = Machine(8, 28)
    machine.load(SMALL, "small")
    assert machine.plans["small"].uses_gpu
    assert machine.load(LARGE, "large", is_for_chat=True) == ["large"]
    assert machine.load(SMALL, "small") == ["large", "small"]
    assert not machine.plans["small"].uses_gpu and machine.plans["small"].context >= 8192


def test_models_share_a_card_that_holds_both():
    machine = Machine(48, 64)
    machine.load(SMALL, "small")
    assert machine.load(LARGE, "large") == ["small", "large"]
    assert {plan.mode for plan in machine.plans.values()} == {"resident"}
    assert sum(plan.vram_bytes for plan in machine.plans.values()) <= 48 * GIB


def test_two_large_models_take_turns_and_the_small_one_stays():
    machine = Machine(None, 30)
    machine.load(LARGE, "first")
    machine.load(SMALL, "small")
    assert machine.load(LARGE, "second") == ["small", "second"]


def test_with_no_room_left_only_a_chat_evicts_the_large_model():
    machine = Machine(None, 12)
    machine.load(LARGE, "large")
    with pytest.raises(NoRoomError):
        machine.load(SMALL, "small")
    assert machine.load(SMALL, "small", is_for_chat=True) == ["small"]


def test_ram_that_a_cache_has_not_touched_is_lent_unless_there_is_a_cap():
    large = Tenant("large", 16 * GIB, 28 * GIB, 18 * GIB, 0)
    asked = NewRetriever(90 * MIB, Options()), 90 * MIB, [large], Budget(None, 28 * GIB)
    assert not choose(*asked, may_borrow=True, is_for_chat=False).evicted
    with pytest.raises(NoRoomError):
        choose(*asked, may_borrow=False, is_for_chat=False)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9), max_size=5), st.integers(1, 9), st.integers(20, 40))
def test_what_stays_fits_and_none_goes_that_could_stay(sizes, size, total_gib):
    def needs(gib):
        return 700 * MIB + 2 * gib * GIB

    tenants = [Tenant("", GIB, needs(each), 0, 0) for each in sizes]
    newcomer, total = NewRetriever(size * GIB, Options()), Budget(None, total_gib * GIB)
    evicted = choose(newcomer, GIB, tenants, total, may_borrow=True, is_for_chat=True).evicted
    used = needs(size) + sum(each.planned_ram_bytes for each in tenants if each not in evicted)
    assert used <= total.ram_bytes
    assert all(used + each.planned_ram_bytes > total.ram_bytes for each in evicted)


def test_a_cap_on_ram_is_shared_and_a_context_is_held_to_the_models_own(tiny_chat, monkeypatch):
    async def start(model, options, *_):
        return options

    async def options_beside(planned_bytes):
        placer = Placer(lambda _: Options("cpu", ram="2GiB", context=10**7), None, Reporter())
        model = Model.at("tiny", Runnable(tiny_chat))
        await (await placer(model, [], True)).start()
        other = Tenant("other", 1, planned_bytes, 100 * MIB, 0)
        return await (await placer(model, [other], True)).start()

    monkeypatch.setattr(Worker, "start", start)
    beside, alone = (asyncio.run(options_beside(size * MIB)) for size in (500, 1900))
    assert (beside.ram, alone.ram) == ((2048 - 500) * MIB, "2GiB")
    assert beside.context == alone.context == 163840
