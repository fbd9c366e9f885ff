"""The event loop, and the signals that reach it."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_SHELL_EXIT_SECONDS = 1


def run(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(main)


def handle_signals(*, stop: Callable[[], None], reload: Callable[[], None]) -> None:
    """SIGHUP asks for a reload, unless it means that the terminal has closed. `nohup` starts us with it ignored."""
    loop = asyncio.get_running_loop()
    ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    has_stopped = False

    def hang_up(*, is_second_look: bool = False) -> None:
        nonlocal has_stopped
        if ends_with_terminal and not _has_terminal():
            # The shell and the kernel each send the signal, and a second stop would cut running requests.
            if not has_stopped:
                has_stopped = True
                stop()
        elif not is_second_look:
            reload()
            # A shell that exits signals its jobs while the terminal is still there.
            loop.call_later(_SHELL_EXIT_SECONDS, lambda: hang_up(is_second_look=True))

    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    loop.add_signal_handler(signal.SIGHUP, hang_up)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
