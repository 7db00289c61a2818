from random import Random

import pytest

from tests.faults.making import undisturbed
from tests.faults.support import add_tokenizer
from tests.support.hub import Hub
from tests.support.sources import micro, scatter, write_folder


@pytest.fixture
def random(request):
    return Random(request.node.name.partition("@")[0])


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A chat model in shards, with an MTP layer, which the writer treats apart."""
    config = micro("v3", vocab_size=261, num_nextn_predict_layers=1, eos_token_id=258)
    folder = write_folder(tmp_path_factory.mktemp("source") / "tiny", config)
    scatter(folder)
    return add_tokenizer(folder)


@pytest.fixture(scope="package")
def hub_server(source, tmp_path_factory):
    with Hub(source, tmp_path_factory.mktemp("hf")) as server:
        yield server


@pytest.fixture(autouse=True)
def hub(hub_server, monkeypatch):
    """For every test, since a model that seems to be missing is pulled."""
    hub_server.serve_this_process(monkeypatch)
    hub_server.downloads.clear()
    return hub_server


@pytest.fixture(scope="package")
def calm(hub_server, source, tmp_path_factory):
    """Gives the `Calm` of a way to make a model."""
    known = {}

    def calm_of(way):
        if way not in known:
            known[way] = undisturbed(way, source, tmp_path_factory.mktemp("calm"))
        return known[way]

    return calm_of
