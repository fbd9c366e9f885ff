"""Running a program that takes over the terminal."""

import signal
import subprocess
from collections.abc import Mapping, Sequence


def run(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns its status as a shell would. The signals that are meant for it do not end this process."""
    with subprocess.Popen(command, env=env) as child:
        # The terminal sends its own signals to the child too.
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGQUIT), lambda _number, _frame: None)
        handlers |= dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda number, _frame: child.send_signal(number))
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 - status if status < 0 else status
