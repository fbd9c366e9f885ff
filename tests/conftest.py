import contextlib
import logging

import pytest
from hypothesis import HealthCheck, settings

from tests.support.in_process import InProcess, WholeService
from warmslot.observability import logs

settings.register_profile(
    "warmslot",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("warmslot")


@pytest.fixture(autouse=True)
def own_logging():
    """A command sets up logging for the whole process. Left in place, that would change what later tests see."""
    root = logging.getLogger()
    loggers = [root, *map(logging.getLogger, logs.LOGGERS)]
    levels = [logger.level for logger in loggers]
    handlers = list(root.handlers)
    yield
    root.handlers[:] = handlers
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.fixture
async def make_in_process(aiohttp_client, aiohttp_server, monkeypatch):
    async def connect(app):
        return await aiohttp_client(await aiohttp_server(app, access_log=None, shutdown_timeout=0.5))

    def make(folder):
        warmslot = InProcess(folder, connect, monkeypatch)
        stack.push_async_callback(warmslot.close)
        return warmslot

    async with contextlib.AsyncExitStack() as stack:
        yield make


@pytest.fixture
def in_process(make_in_process, tmp_path):
    return make_in_process(tmp_path)


@pytest.fixture
async def whole_service(tmp_path, monkeypatch):
    warmslot = WholeService(tmp_path, None, monkeypatch)
    yield warmslot
    await warmslot.close()


@pytest.fixture
def serve(in_process):
    return in_process.start
