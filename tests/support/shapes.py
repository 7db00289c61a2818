from benchmarks.shapes import cut
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.quant.random_weights import RandomWeights


def random_model(shape, layers=2, **changes):
    return RandomWeights(parse_architecture(Settings({**cut(shape, layers), **changes}, shape)))
