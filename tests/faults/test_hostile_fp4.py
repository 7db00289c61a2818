"""Damaged fp4 and its kin run, or are refused, in place and through `quantize`."""

import pytest

from localmla.checkpoint.reader import Checkpoint
from tests.faults.support import seeded, worked
from tests.faults.test_hostile_models import first_logits, misshapen, refused, spoiled
from tests.support.cli import localmla_here
from tests.support.fp4 import write_case
from tests.support.sources import FP4_CASES, fixture_tensors, read_all


@seeded(1)
@pytest.mark.parametrize("case", FP4_CASES)
def test_each_kind_of_tensor(case, random, tmp_path):
    assert first_logits(write_case(tmp_path / "sound", case)).isfinite().all()
    sound = fixture_tensors(case)
    for kind in sorted({name.rpartition(".")[2] for name in sound}):
        name = random.choice(sorted(name for name in sound if name.endswith(f".{kind}")))
        change = random.choice([spoiled, misshapen])
        damaged = change(sound[name].reshape(sound[name].shape or 1), random)
        folder = write_case(tmp_path / kind, case, {**sound, name: damaged})
        out = tmp_path / f"{kind}-stored"
        if worked(localmla_here("quantize", folder, "--out", out, "--scheme", "none")):
            assert read_all(Checkpoint(out))
            refused(folder, random)  # huge scales may overflow. Any other error fails the test
        else:
            assert refused(folder, random)
