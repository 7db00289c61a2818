import numpy as np

from localmla.bench.measure import Workload, measure
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter


def test_no_reply_repeats_the_picks_of_another(tiny_original, monkeypatch):
    """A cache of experts would learn them, and seem faster than it is."""
    monkeypatch.setattr("localmla.bench.measure.read_bandwidth", lambda *_: 1e9)
    source, workload = Checkpoint(tiny_original), Workload(4, 3, repeats=3)
    trace = np.random.default_rng(0).random((64, 2, 6)).argsort()[..., :3].astype(np.int32)
    engine = start_engine(source, Options("cpu", 1, context=64), Reporter(), trace=trace)
    forward, decoded = engine.runner.model.forward, []

    def noting(tokens, *arguments, **options):
        activations = forward(tokens, *arguments, **options)
        decoded.append([picks[0].tolist() for picks in activations.picks])
        return activations

    monkeypatch.setattr(engine.runner.model, "forward", noting)
    measure(engine, Footprint.of(source.architecture, source.format), workload, Reporter(), True)
    count = workload.repeats * workload.reply_tokens
    assert decoded[-count:] == trace[:count].tolist()
