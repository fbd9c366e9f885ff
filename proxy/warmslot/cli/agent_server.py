"""The Warmslot that `launch` starts. It runs in the background for as long as any agent uses it.

Each `launch` shares the lock `users` while its agent runs. The server waits for that lock, so it stops, and saves its
cache, when the last of them has ended in whatever way. It holds the lock `running` until it has.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import typer

from warmslot import paths
from warmslot.cli.common import reporting
from warmslot.platform import event_loop, locks

if TYPE_CHECKING:
    from warmslot.config_loader import ConfigSource


@dataclass(frozen=True)
class AgentServer:
    folder: Path

    @classmethod
    def of(cls, source: "ConfigSource") -> Self:
        name = hashlib.sha256(os.fsencode(f"{source.path}\0{source.model}\0{source.listen}")).hexdigest()[:16]
        folder = paths.home() / "launch" / name
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        return cls(folder)

    @classmethod
    def at(cls, url: str) -> Self | None:
        known = (cls(path.parent) for path in paths.home().glob("launch/*/url"))
        return next((server for server in known if server.url == url and server.is_running), None)

    @property
    def url(self) -> str:
        return (self.folder / "url").read_text()

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def is_running(self) -> bool:
        return not locks.is_free(self.folder / "running", shared=True)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """One that is stopping is waited for first. The last user to leave waits until the cache is saved."""
        users = self.folder / "users"
        try:
            with locks.hold(users, shared=True):
                yield
        finally:
            has_others = not locks.is_free(users) and locks.is_free(users, shared=True)
            if self.is_running and not has_others:
                typer.echo("Stopping Warmslot, and saving its cache.", err=True)
                locks.hold(self.folder / "running", shared=True).close()

    def start(self, source: "ConfigSource", url: str) -> None:
        """Call it within `kept`. It does nothing if another `launch` was quicker."""
        with locks.hold(self.folder / "starting"):
            if self.is_running:
                return
            (self.folder / "url").write_text(url)
            options = json.dumps([source.path and str(source.path), source.model, source.listen, source.context])
            command = [
                sys.executable,
                "-P",
                "-c",
                f"import {__name__} as server; server.main()",
                str(self.folder),
                options,
            ]
            with self.log.open("wb") as log, locks.hold(self.folder / "running") as running:
                # Its own session keeps the terminal's Ctrl-C, which agents use to end a reply, from it.
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[running.fileno()],
                    start_new_session=True,
                )


def _serve(folder: Path, options: str) -> None:
    from warmslot.config_loader import ConfigSource
    from warmslot.models.resources import is_state_free
    from warmslot.observability import logs
    from warmslot.service import Service
    from warmslot.tasks import in_daemon_thread

    path, model, listen, context = json.loads(options)
    source = ConfigSource(path and Path(path), model, listen, preset="agent", context=context)
    setup = source.load()
    if not (path or is_state_free(setup.config)):
        # Without a state folder, the cache would end with the agent.
        source = replace(source, data={"state_dir": str(paths.instances() / "launch" / folder.name)})
        setup = source.load()
    logs.configure(setup.config.log_format)

    def wait_for_users() -> None:
        with locks.hold(folder / "users") as users:
            os.dup(users.fileno())  # Newcomers wait until this process is gone.

    async def serve() -> None:
        service = Service(source, setup)
        unused = asyncio.ensure_future(in_daemon_thread(wait_for_users))
        unused.add_done_callback(lambda _: service.stop())
        await service.run_until_signalled()

    event_loop.run(serve())


def main() -> None:
    typer.run(reporting(_serve))
