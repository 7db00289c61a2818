"""The packages that users install. The wheel is made from the objects that setup left in build/."""

import importlib.metadata
import platform
import re
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from localmla.engine.kernels.cpu.backend import instruction_sets
from localmla.platform.gpu_check import GpuFacts
from tests.support.cli import environment

pytestmark = pytest.mark.xdist_group("wheel")
ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip", "--quiet"
WIDE_LEAVES = {"avx2", "avx_vnni", "avx512_vnni"}
# AVX and its heirs all start with a v. The rest is what compilers use of SSE3 to SSE4.2 and BMI.
BEYOND_BASELINE = re.compile(
    r"\t(v\w+|movddup|movs[hl]dup|hadd\w+|pshufb|palignr|pabs\w|pmov[sz]x\w+|pmulld|packusdw"
    r"|p?blend\w+|p(?:ins|ext)r[bdq]|insertps|round[sp][sd]|pm(?:in|ax)(?:s[bd]|u[wd])"
    r"|pcmp(?:eq|gt)q|ptest|popcnt|lzcnt|movbe|andn|bzhi|mulx|rorx|s[ah][lr]x)\s"
)


def run(*command, cwd=ROOT):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def tracked(*paths):
    return set(run("git", "ls-files", *paths).stdout.splitlines())


def dependencies(distribution, found):
    """Adds to `found` all that an installer would bring, but Triton."""
    for needed in map(Requirement, distribution.requires or ()):
        name = canonicalize_name(needed.name)
        wanted = needed.marker is None or needed.marker.evaluate({"extra": ""})
        if wanted and name != "triton" and name not in found:
            found[name] = importlib.metadata.distribution(name)
            dependencies(found[name], found)
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ".")
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture
def installed(wheel, tmp_path):
    """A new environment, with links to the wheel's dependencies and to no tool of the tests."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", wheel)
    [packages] = folder.glob("lib/*/site-packages")
    [own] = importlib.metadata.distributions(name="localmla", path=[str(packages)])
    tops = {
        top: distribution.locate_file(top)
        for distribution in dependencies(own, {}).values()
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    }
    for top, target in tops.items():
        (packages / top).symlink_to(target)
    return folder / "bin/localmla"


def test_the_wheel_answers_outside_the_checkout_without_triton(installed, tmp_path):
    model = ROOT / "tests/fixtures/format-2"
    done = run(installed, "run", model, "Hello", "--max-tokens", "4", cwd=tmp_path)
    assert "Tokens: 4 written" in done.stderr and f"C++ ({instruction_sets()[0]}," in done.stderr
    why = "The NVIDIA card is not used" if GpuFacts.gather().card else "has no NVIDIA card"
    assert "Running on the CPU" in done.stderr and why in done.stderr


def test_the_wheel_holds_the_whole_package_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        for name in tracked("localmla", ":!*/native/*"):
            assert archive.read(name) == (ROOT / name).read_bytes()
        assert any(name.endswith("/licenses/LICENSE") for name in archive.namelist())
        assert sum(name.endswith(".so") for name in archive.namelist()) == 1


def test_the_source_package_holds_all_that_a_build_reads(tmp_path):
    program = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, tmp_path)
    [path] = tmp_path.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        top = path.name.removesuffix(".tar.gz")
        for name in tracked("localmla", "CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
            assert archive.extractfile(f"{top}/{name}").read() == (ROOT / name).read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 instructions")
def test_newer_instructions_are_reached_only_through_a_table_of_leaves(wheel):
    tag = wheel.stem.split("-", 2)[2]
    wide = set()
    for target in (ROOT / "build" / tag / "CMakeFiles").glob("*.dir"):
        objects = list(target.rglob("*.o"))
        if BEYOND_BASELINE.search(run("objdump", "-d", "--no-show-raw-insn", *objects).stdout):
            wide.add(target.stem)
            # The linker could hand any other symbol to code that runs on every processor.
            exported = run("nm", "-A", "--extern-only", "--defined-only", "--demangle", *objects)
            names = {line.split(maxsplit=2)[2] for line in exported.stdout.splitlines()}
            own = rf"localmla::{target.stem}_(blocks|gating)::"  # namespaces of these leaves alone
            others = {name for name in names if not re.match(own, name)}
            assert others - {"DW.ref.__gxx_personality_v0"} == {f"localmla::{target.stem}"}
            assert ".init_array" not in run("objdump", "-h", *objects).stdout
    assert wide == WIDE_LEAVES
