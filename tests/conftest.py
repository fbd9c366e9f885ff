import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.support.in_process import InProcess

settings.register_profile(
    "warmslot",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("warmslot")


@pytest.fixture
async def in_process(tmp_path, monkeypatch):
    async with contextlib.AsyncExitStack() as stack:
        yield InProcess(tmp_path, stack, monkeypatch)


@pytest.fixture
def serve(in_process):
    return in_process.start
