"""A source whose tensors are kept is weighed as they are, before any of them is downloaded."""

from pathlib import Path

import pytest

from localmla.checkpoint.reader import Checkpoint
from localmla.cli import common
from localmla.errors import InputError
from tests.store.support import NAME, pull
from tests.store.test_streaming import DESC_ACT, FILE, fp8, gptq, publish
from tests.store.test_streaming_fp4 import WIDE, modelopt
from tests.support.cli import localmla_here

SOURCES = {
    "gptq": lambda hub: publish(hub, gptq(bias=True), **DESC_ACT),
    "nvfp4": lambda hub: publish(hub, modelopt(), WIDE, quant_algo="NVFP4"),
}


def planned(model, *flags):
    result = localmla_here("plan", model, "--device", "cpu", "--ram", "8GiB", *flags, "--json")
    return result.json()["weight_bytes"]


@pytest.mark.parametrize("packing", SOURCES)
def test_plan_and_the_question_tell_what_is_then_installed(packing, hub, monkeypatch):
    size, costs = SOURCES[packing](hub), []
    by_recipe = planned(NAME, "--scheme", "int4")
    there, here = planned(NAME), planned(hub.folder)

    def decline(cost):
        costs.append(cost)
        raise InputError("No.")

    with monkeypatch.context() as patch:
        patch.setattr(common, "approver", lambda *_: decline)
        sent = hub.sent_bytes
        pull(NAME).refusal()
        assert hub.sent_bytes - sent < size / 4
    installed = Checkpoint(Path(pull(NAME).json()["path"]))
    formats = {entry: installed.format(entry) for entry in installed.inventory}
    unordered = (f._replace(ordered=False).stored_bytes(*e.shape) for e, f in formats.items())
    assert costs[0].installed_bytes == sum(unordered)
    assert there == here != by_recipe
    assert packing == "gptq" or there == planned(NAME)  # column orders are not read


def test_of_an_original_in_fp8_plan_reads_only_the_config(hub):
    publish(hub, fp8(), quant_method="fp8", weight_block_size=[128, 128])
    assert planned(NAME) == planned(NAME, "--scheme", "int4")
    assert FILE not in {name for name, _ in hub.downloads}
