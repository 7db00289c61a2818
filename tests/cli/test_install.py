"""Whatever Python a user has, `scripts/setup` installs a tested pair or says what is wrong."""

import ast
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from scripts import check_python
from tests.support.cli import environment
from tests.support.pins import ROOT, exact_version, pinned_versions, pins

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ADMITTED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}
PYTHONS = [f"3.{minor}" for minor in range(6, 30)]
ACCEPTED = list(SpecifierSet(PROJECT["requires-python"]).filter(PYTHONS))
# From the package index: each torch's own pin of Triton, and the newest Python it has a wheel for.
TORCH_FACTS = {"2.13.0": ("3.7.1", "3.14"), "2.16.0": ("3.9.0", "3.15")}


@pytest.mark.parametrize("python", ACCEPTED)
def test_each_accepted_python_gets_a_torch_that_exists_and_its_own_triton(python):
    machine = {"python_version": python, "sys_platform": "linux"}
    chosen = [(pin.name, exact_version(pin)) for pin in pins() if pin.marker.evaluate(machine)]
    assert [name for name, _ in chosen] == ["torch", "triton"]
    triton, newest_python = TORCH_FACTS[dict(chosen)["torch"]]
    assert dict(chosen)["triton"] == triton and Version(python) <= Version(newest_python)
    assert all(version in ADMITTED[name] for name, version in chosen)


def test_every_triton_that_an_install_picks_is_checked_for_desktop_cards():
    from tests.kernels.test_cards import CASES

    # Where torch pins no Triton, and for a plain `pip install .`, pip takes the newest admitted.
    [newest] = (each.version for each in ADMITTED["triton"] if each.operator == "<=")
    for version in {newest, *pinned_versions("triton")}:
        assert {86, 89, 120} <= {card for each, card in CASES if each == version}


@pytest.mark.parametrize("python", PYTHONS)
def test_setup_accepts_the_pythons_that_the_package_does(python, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", Version(python).release)
        problem = check_python.problem()
    assert (problem == "") if python in ACCEPTED else ("needs Python 3.11 to 3.15" in problem)


def set_up_with(python, tmp_path):
    for name in ("scripts", "localmla/engine/kernels/cpu/native"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path)
    variables = environment(PYTHON=str(python))
    return subprocess.run(tmp_path / "scripts/setup", env=variables, capture_output=True, text=True)


def test_setup_takes_torch_and_triton_from_the_pins(tmp_path):
    recorder = tmp_path / "python"  # writes down its arguments, and has no torch
    recorder.write_text(
        f"""#!/bin/sh
        echo "$*" >>{tmp_path}/calls
        case "$*" in
            *"-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
            *"pip show"*) exit 1 ;;
        esac"""
    )
    recorder.chmod(0o755)
    assert set_up_with(recorder, tmp_path).returncode == 0
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls[0] == "scripts/check_python.py"
    installs = [call.partition(" install --quiet ")[2] for call in calls if " install " in call]
    assert installs == ["--requirement scripts/pins.txt", "--editable ."]


def test_setup_names_a_python_that_is_not_there(tmp_path):
    done = set_up_with("python2.99", tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("There is no python2.99. Install")
    assert not (tmp_path / ".venv").exists()


def test_sqlite_gets_its_options_by_keyword_as_python_3_15_requires():
    calls = [
        node
        for path in (ROOT / "localmla").rglob("*.py")
        if "sqlite3" in (source := path.read_text("utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "sqlite3.connect"
    ]
    assert calls and [ast.unparse(call) for call in calls if len(call.args) > 1] == []
