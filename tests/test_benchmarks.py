"""Nothing else in the suite would notice that a benchmark imports a name which has gone."""

import importlib
import pkgutil

import benchmarks


def test_every_benchmark_imports():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    for name in names - {"quality_plot"}:  # it imports only matplotlib, which writes a font cache
        importlib.import_module(f"benchmarks.{name}")
