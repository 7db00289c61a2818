"""Nothing else in the suite would notice that a benchmark imports a name which has gone."""

import importlib
import pkgutil
import re
from pathlib import Path

import benchmarks


def test_every_benchmark_imports():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    for name in names - {"quality_plot"}:  # it imports only matplotlib, which writes a font cache
        importlib.import_module(f"benchmarks.{name}")


def test_benchmarks_and_tests_share_code_only_through_the_support_folder():
    root = Path(__file__).parents[1]
    for files, module in (
        ("tests/*/**/*.py", "benchmarks"),
        ("benchmarks/*.py", r"tests(?!\.support)"),
    ):
        forbidden = re.compile(rf"^ *(from|import) {module}\b", re.MULTILINE)
        assert not [path for path in root.glob(files) if forbidden.search(path.read_text())]
