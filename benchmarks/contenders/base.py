"""A contender: the processes that serve one replay."""

import abc
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from benchmarks.logs import ServerLogs
from benchmarks.rig import Rig
from tests.support import serving
from warmslot.plugin import JSON


class Contender(abc.ABC):
    def __init__(self, rig: Rig, folder: Path) -> None:
        self.rig = rig
        self.folder = folder
        self.logs = ServerLogs(folder)
        self._running = contextlib.ExitStack()
        self._in_turn: Iterator[serving.Endpoint] = iter(())

    @abc.abstractmethod
    def launch(self) -> Iterator[serving.Endpoint]:
        """Start whatever takes requests. Each llama-server must be run through `self.logs.binary`."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            self._in_turn = itertools.cycle([on_failure.enter_context(endpoint) for endpoint in self.launch()])
            self.logs.skip_start_up()
            self._running = on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()

    def chat(self, body: JSON) -> JSON:
        answer: JSON = next(self._in_turn).ok("/v1/chat/completions", body)
        return answer
