import shutil

import pytest

import localmla
from tests.chat.test_prompt import NATIVE
from tests.support.tiny import change_json


@pytest.fixture(scope="package")
def folder(tiny_original, tmp_path_factory):
    folder = shutil.copytree(tiny_original, tmp_path_factory.mktemp("api") / "tiny")
    change_json(folder / "tokenizer_config.json", chat_template=NATIVE)
    return folder


@pytest.fixture(scope="package")
def model(folder):
    with localmla.load(folder, device="cpu", threads=1, context=1024, batch=4) as model:
        yield model
