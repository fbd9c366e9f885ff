"""Opening and closing what all models share: the state folder, the snapshots, the plugins' database, usage."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from warmslot import paths
from warmslot.cache.shared.tier import Share
from warmslot.cache.shared.vault import stretched
from warmslot.cache.store import SnapshotStore
from warmslot.config.schema import GB, CacheConfig, Config
from warmslot.config_loader import ResolvedConfig
from warmslot.errors import SetupError
from warmslot.launch.command_line import RuntimePaths
from warmslot.launch.host import Host
from warmslot.plugin_manager.database import Database
from warmslot.usage.store import UsageStore, kept_usage
from warmslot.usage.totals import Usage

log = logging.getLogger(__name__)

MAX_DEFAULT_MEMORY = 8 * GB
"""What a bare server allows its own prompt cache."""
LOCK_POLL_SECONDS = 0.2


@dataclass
class Resources:
    host: Host
    paths: RuntimePaths
    store: SnapshotStore
    database: Database
    usage: Usage

    patience: float = 60
    """Seconds that a shutdown or an unload waits for slots to be given back, or to be saved."""


class StateInUseError(SetupError):
    pass


def state_folder(config: Config) -> Path:
    return config.state_dir or paths.home() / "state"


@contextlib.contextmanager
def locked(state: Path) -> Iterator[Path]:
    lock = filelock.FileLock(state / "lock", mode=0o600)
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise StateInUseError(f"Another Warmslot is using {state}.") from None
    except OSError as error:
        raise SetupError(f"Can't use {state} as `state_dir`: {error.strerror}") from None
    try:
        yield state
    finally:
        lock.release()


def is_state_free(config: Config) -> bool:
    """Whether no running Warmslot holds this configuration's state folder."""
    try:
        with locked(state_folder(config)):
            return True
    except StateInUseError:
        return False


async def share_of(cache: CacheConfig, host: Host) -> Share | None:
    if not (cache.shared and cache.shared_secret):
        return None
    key = await asyncio.to_thread(stretched, cache.shared_secret)
    return Share(cache.shared, host.bucket(cache.shared), key, cache.shared_size, cache.max_age or math.inf)


@contextlib.asynccontextmanager
async def open_resources(setup: ResolvedConfig, host: Host | None = None) -> AsyncIterator[Resources]:
    host = host or Host()
    config = setup.config
    memory = config.cache.memory
    if memory is None:
        memory = min(host.memory().limit // 4, MAX_DEFAULT_MEMORY)
    share = await share_of(config.cache, host)
    # The lock is released last, also if it is taken late.
    async with contextlib.AsyncExitStack() as held, contextlib.AsyncExitStack() as stack:
        state = None
        try:
            state = held.enter_context(locked(state_folder(config))) if config.cache.uses_disk else None
        except StateInUseError as error:
            if config.state_dir:
                raise SetupError(f"{error} Give this one a `state_dir` of its own.") from None
            log.warning("%s This one keeps its cache in memory until that is free, or has a `state_dir`.", error)
        runtime = stack.enter_context(host.runtime_folder())
        database = await asyncio.to_thread(Database, state, config.cache.plugins, config.cache.max_age)
        stack.callback(database.close)
        store = SnapshotStore(runtime.path, memory=memory, is_in_ram=runtime.is_in_ram, share=share)
        if state:
            await store.open_disk(state, config.cache.disk)
        stack.push_async_callback(store.close)
        places = RuntimePaths(runtime, store.folder, state, memory, setup.folder, config.log_prompts)
        resources = Resources(host, places, store, database, Usage())
        if state:
            await held.enter_async_context(kept_usage(state, resources.usage, known=Usage()))
        elif config.cache.uses_disk:
            await stack.enter_async_context(_taking_over(config, resources, held))
        yield resources


@contextlib.asynccontextmanager
async def _taking_over(config: Config, resources: Resources, held: contextlib.AsyncExitStack) -> AsyncIterator[None]:
    """Wait in the background for the state folder. Its usage so far counts at once, so that no quota is fresh."""
    state = state_folder(config)
    known = await asyncio.to_thread(UsageStore(state).read)
    resources.usage.catch_up(Usage(), known)
    is_ending = asyncio.Event()

    async def take_over() -> None:
        while not _try_lock(state, held):
            if is_ending.is_set():
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_ending.wait(), LOCK_POLL_SECONDS)
        await resources.database.move_to(state)
        await held.enter_async_context(kept_usage(state, resources.usage, known))
        await resources.store.open_disk(state, config.cache.disk)
        log.info("%s has become free, and this Warmslot now keeps its state there.", state)

    task = asyncio.create_task(take_over())
    try:
        yield
    finally:
        is_ending.set()
        await task


def _try_lock(state: Path, held: contextlib.AsyncExitStack) -> bool:
    try:
        held.enter_context(locked(state))
    except SetupError:
        return False
    return True
