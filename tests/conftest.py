import gc
import os
import shutil

import pytest
import torch
from hypothesis import settings

if not (torch.cuda.is_available() or os.environ.get("LOCALMLA_TEST_PTX")):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ["LOCALMLA_APPS"] = "none"  # no test sees what this machine's other apps hold

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support", "tests.server.support")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It makes millions of objects that stay, which each full collection of garbage would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("granite"):
            item.add_marker(pytest.mark.xdist_group("granite"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True, scope="session")
def home_of_shared_fixtures(tmp_path_factory):
    """They are set up before `home`, and their workers would write to the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALMLA_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALMLA_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def granite_home(tmp_path_factory):
    """A home in which the README's first command has pulled Granite, and that command's result."""
    from tests.support.cli import localmla

    home = tmp_path_factory.mktemp("granite")
    question = "What is the capital of France?"
    return home, localmla("run", "granite-moe-1b", question, "--json", home=home, timeout_s=900)


@pytest.fixture(scope="session")
def granite(granite_home):
    [folder] = granite_home[0].glob("models/*/int4")
    return folder


@pytest.fixture(scope="session")
def tiny_original(tmp_path_factory):
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("original") / "tiny"
    tiny.write_model(folder, tiny.tiny("v2-lite"), torch.bfloat16)
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture
def tiny_chat(tiny_original, tmp_path):
    """A bf16 chat model that the test may change."""
    return shutil.copytree(tiny_original, tmp_path / "tiny")


@pytest.fixture
def apps(tmp_path, monkeypatch):
    """Other apps' folders, which are empty until the test fills them."""
    from tests.support.apps import Apps

    return Apps(tmp_path / "apps", monkeypatch)
