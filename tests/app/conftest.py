import time

import pytest

pytest.register_assert_rewrite("tests.app.window")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def same_everywhere(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("NO_COLOR", raising=False)
        patch.delenv("LOCALMLA_API_KEY", raising=False)
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()
