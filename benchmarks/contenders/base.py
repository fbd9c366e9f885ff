"""A contender: the processes that serve one replay."""

import abc
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from benchmarks.logs import ServerLogs
from benchmarks.rig import Rig
from benchmarks.support import serving
from warmslot.plugin import JSON


class UnableError(Exception):
    """A contender can't run a workload."""


class Contender(abc.ABC):
    def __init__(self, rig: Rig, folder: Path) -> None:
        self.rig = rig
        self.folder = folder
        self.logs = ServerLogs(folder)
        self.running = contextlib.ExitStack()
        self.keeps_users_apart = False
        self._in_turn: Iterator[serving.Endpoint] = iter(())

    @abc.abstractmethod
    def launch(self) -> Iterator[serving.Endpoint]:
        """Start whatever takes requests. Each llama-server must be run through `self.logs.binary`."""

    def __enter__(self) -> Self:
        with self.running:
            self._in_turn = itertools.cycle([self.running.enter_context(endpoint) for endpoint in self.launch()])
            self.logs.skip_start_up()
            self.running = self.running.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.running.close()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()

    def declare(self, system: str) -> None:
        """Keep users' caches apart from now on but for this system prompt, if it can."""
        return

    def chat(self, body: JSON, session: str) -> JSON | None:
        """None if the prompt is refused as too long."""
        headers = {"x-session-id": session} | ({"X-Warmslot-Scope": session} if self.keeps_users_apart else {})
        try:
            status, answer = next(self._in_turn).call("/v1/chat/completions", body, headers)
        except ConnectionError:
            raise UnableError("it drops the connection") from None
        if status == 400 and "context" in str(answer):
            return None
        if status != 200:
            raise UnableError(f"it answers {status}")
        return dict(answer)

    def work(self, waited: int) -> list[int]:
        """The prompt tokens that each server evaluated. `waited` is what the replies reported."""
        work = self.logs.work()
        if sum(work) < waited:
            raise RuntimeError("The logs show less work than the replies report: this build's log is not understood.")
        return work
