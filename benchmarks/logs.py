"""Counting the prompt tokens that servers evaluated, from their own logs."""

import re
import shlex
from pathlib import Path

from benchmarks.support import models

_LENGTH = re.compile(r"task (\d+) \| new prompt, .*task\.n_tokens = (\d+)")
_REUSED = re.compile(r"task (\d+) \| cached n_tokens = (\d+)")
_HELD = re.compile(r"task (\d+) \| stop processing: n_tokens = (\d+)")


def evaluated_by_task(log: str) -> dict[int, int]:
    """A cancelled task prints no timings, so work is read from what its slot held before and after."""
    lengths, held = dict(_LENGTH.findall(log)), dict(_HELD.findall(log))
    reused = dict(reversed(_REUSED.findall(log)))  # The line is repeated for each batch: keep the first.
    return {
        int(task): min(int(length), int(held.get(task, length))) - int(reused[task])
        for task, length in lengths.items()
        if task in reused
    }


class ServerLogs:
    """Whoever starts `binary` gets a llama-server that also logs to a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start_up: dict[Path, set[int]] = {}
        self.binary = folder / "llama-server"
        server, prefix = shlex.quote(str(models.llama_server())), shlex.quote(str(folder / "server-"))
        self.binary.write_text(f'#!/bin/sh\nexec {server} "$@" --log-verbosity 4 --log-file {prefix}$$.log\n')
        self.binary.chmod(0o700)

    def skip_start_up(self) -> None:
        """Leave out what newly started servers have done so far, such as Warmslot's probe."""
        for path, tasks in self._read().items():
            self._start_up.setdefault(path, set(tasks))

    def work(self) -> list[int]:
        """The tokens evaluated by each server process that did any work."""
        totals = [
            sum(tokens for task, tokens in tasks.items() if task not in self._start_up.get(path, ()))
            for path, tasks in self._read().items()
        ]
        return [total for total in totals if total]

    def _read(self) -> dict[Path, dict[int, int]]:
        paths = sorted(self._folder.glob("server-*.log"))
        return {path: evaluated_by_task(path.read_text(errors="replace")) for path in paths}
