"""Times int4, int3 and int2 on a GPU, with V2-Lite's shape and random weights.

python -m benchmarks.quality_speed [vram] [ram] [avx2]

With `ram` and `avx2` all experts are in RAM, and random picks replace the routers'.
"""

import argparse
import contextlib
import os
from unittest import mock

from benchmarks.gpu import weights
from benchmarks.offload import CASES, Case
from localmla.bench.measure import Workload, measure, random_trace
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.startup import start_engine
from localmla.quant.recipe import FITTED
from localmla.reporting import Reporter

PLACES = {"vram": Case("v2-lite", {}), "ram": CASES["v2-lite"], "avx2": CASES["v2-lite-avx2"]}
WORKLOAD = Workload(4096, 64)


def speeds(case: Case, scheme: str) -> tuple[float, float]:
    """Of decode and of prefill."""
    source = weights(case.shape, scheme)
    footprint = Footprint.of(source.architecture, source.format)
    trace = random_trace(footprint) if case.options else None
    options = Options(
        "cuda", context=WORKLOAD.context, speculate="off", keeps_history=False, **case.options
    )
    with (
        mock.patch.dict(os.environ, case.variables or {}),
        contextlib.closing(start_engine(source, options, Reporter(), trace=trace)) as engine,
    ):
        result = measure(engine, footprint, WORKLOAD, Reporter(), is_traced=trace is not None)
    return result.decode_tps, result.prefill_tps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="+", choices=PLACES)
    places = parser.parse_args().places
    print("| Experts | Scheme | Decode | Over int4's | Prefill |")
    for place in places:
        usual = None
        for scheme in FITTED:
            decode, prefill = speeds(PLACES[place], scheme)
            usual = usual or decode
            row = f"{place} | {scheme} | {decode:.1f} | {decode / usual:.2f} | {prefill:.0f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
