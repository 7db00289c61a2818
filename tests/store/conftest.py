import shutil

import pytest

from tests.store.support import SOURCE
from tests.support.hub import Hub


@pytest.fixture
def source(tmp_path):
    """A tiny chat model in four shards, which the test may change."""
    return shutil.copytree(SOURCE, tmp_path / "tiny")


@pytest.fixture(autouse=True)
def hub(source, tmp_path, monkeypatch):
    """For every test, since a model that seems to be missing is pulled."""
    with Hub(source, tmp_path / "hf") as server:
        server.serve_this_process(monkeypatch)
        yield server
