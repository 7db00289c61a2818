"""The versions of torch and Triton that `scripts/setup` installs."""

from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def pins():
    lines = (ROOT / "scripts/pins.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def exact_version(pin):
    [specifier] = pin.specifier
    assert specifier.operator == "==" and "*" not in specifier.version, pin
    return specifier.version


def pinned_versions(package):
    return {exact_version(pin) for pin in pins() if pin.name == package}
