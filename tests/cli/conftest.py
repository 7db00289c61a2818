import pytest

from localmla.store import catalogue
from tests.support.published import SHAPES
from tests.support.tiny import write_json


@pytest.fixture
def save(home):
    def save(text, name="config.toml"):
        home.mkdir(exist_ok=True)
        (home / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        catalogue._read.cache_clear()

    return save


@pytest.fixture
def shape(tmp_path):
    (folder := tmp_path / "shape").mkdir()
    write_json(folder / "config.json", SHAPES["granite"])
    return folder
