"""Both ends of a job that runs in a child process, so that its imports and memory go when it does.

The child reports in JSON lines on its stdout, and stops when its stdin closes. The parent holds that
pipe and never writes to it, so it closes however the parent ends.
"""

import json
import logging
import os
import sys
from collections.abc import Callable
from typing import TextIO

from warmslot.errors import SetupError
from warmslot.platform import processes
from warmslot.provision.retries import TransientError

log = logging.getLogger(__name__)

_TRANSIENT_STATUS = 75


def run_job(name: str, **arguments: str | bool | None) -> None:
    """Run the module `jobs.NAME` to its end, logging its notices and raising its error."""
    with processes.start_python("-m", f"{__package__}.jobs.{name}", json.dumps(arguments)) as child:
        assert child.stdout
        for line in child.stdout:
            level, message = json.loads(line)
            if level >= logging.ERROR:
                raise TransientError(message) if child.wait() == _TRANSIENT_STATUS else SetupError(message)
            log.log(level, "%s", message)
        status = child.wait()
    if processes.ending_signal(status) == "SIGKILL":
        raise TransientError(f"The {name} process was killed. The machine may be out of memory.")
    if status != 0:
        raise SetupError(f"The {name} process failed with status {status}; its output is above.")


def serve_job(job: Callable[..., None]) -> None:
    """Be the child: call `job` with the arguments that `run_job` was given."""
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What libraries print must not pass for a report.
    ours = logging.getLogger("warmslot")
    ours.addHandler(_Reporter(reports))
    ours.setLevel(logging.INFO)
    ours.propagate = False

    processes.exit_with_parent()
    try:
        job(**json.loads(sys.argv[1]))
    except (SetupError, OSError) as error:
        ours.error("%s", error)
        sys.exit(_TRANSIENT_STATUS if isinstance(error, TransientError) else 1)


class _Reporter(logging.Handler):
    def __init__(self, pipe: TextIO) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        print(json.dumps([record.levelno, record.getMessage()]), file=self._pipe, flush=True)
