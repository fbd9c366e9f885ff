"""Which failures of the network are worth another try, and when."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from warmslot.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

# A machine with no network waits for all of these at its first start, so they are short.
FIRST_PAUSES = (0.5, 1, 2, 4)
# A download that is under way has shown that there is a network, and waits for it to come back.
LATER_PAUSES = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)
MAX_PAUSE = 300
"""The Hub counts requests over five minutes. GitHub counts them over an hour, which nobody would wait for."""


class TransientError(SetupError):
    """A failure that may pass by itself, such as the network's. No lasting choice may rest on it."""


class RefusedError(SetupError):
    """A host's answer, which would be the same again."""

    def __init__(self, message: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class BusyError(TransientError):
    """A host's answer that it can't serve now."""

    def __init__(self, message: str, seconds: float | None) -> None:
        super().__init__(message)
        self.seconds = seconds


def refusal(host: str, what: str, status: int, headers: Mapping[str, str]) -> RefusedError | BusyError:
    seconds = _asked_pause(headers)
    if status == 429 or (status == 403 and seconds is not None):
        return BusyError(f"The rate limit of {host} is used up (HTTP {status}).", seconds)
    message = f"{host} answered HTTP {status} for {what}."
    if status == 408 or status >= 500:
        return BusyError(message, seconds)
    return RefusedError(message, status, headers)


def retrying(attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Repeat an attempt that fails for a passing cause. Whenever `progress` has grown, the pauses begin anew."""
    pauses = iter(FIRST_PAUSES)
    while True:
        before = progress()
        try:
            return attempt()
        except TransientError as error:
            if progress() > before:
                pauses = iter(LATER_PAUSES)
            pause = next(pauses, None)
            if pause is None:
                raise
            if isinstance(error, BusyError) and error.seconds is not None:
                pause = error.seconds
                if pause > MAX_PAUSE:
                    raise BusyError(f"{error} Try again in {pause / 60:.0f} minutes.", pause) from None
            log.warning("%s Trying again in %g s.", error, round(pause, 1))
            time.sleep(pause)


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    """From `Retry-After`, or else the Hub's or GitHub's own headers for a limit that is used up."""
    after = headers.get("Retry-After", "")
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    if window := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")):
        return float(window[1])
    reset = headers.get("X-RateLimit-Reset", "")
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 1)
    return None
