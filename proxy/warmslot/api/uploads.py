"""One budget for the memory that requests hold, and a deadline for each body."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from aiohttp import web

from warmslot.config.schema import MB, Limits
from warmslot.errors import RequestError
from warmslot.tasks import compute

T = TypeVar("T")

SMALL_BYTES = 256 * 1024
MIN_DEFAULT_BYTES = 256 * MB
MIN_BYTES_A_SECOND = 4096
_CHECKS = 10


class BodyBudget:
    """A call may use at most half of what the others have left, so large ones never take the room of small ones."""

    def __init__(self) -> None:
        self._uploads: set[Upload] = set()

    @property
    def held(self) -> int:
        return sum(upload.held for upload in self._uploads.copy())  # `Upload.work` may ask from another thread.

    @contextlib.contextmanager
    def upload(self, http: web.Request, limits: Limits) -> Iterator["Upload"]:
        """What the call takes is held until it ends, as its parsed body lives that long."""
        upload = Upload(self, http, limits)
        self._uploads.add(upload)
        try:
            yield upload
        finally:
            self._uploads.remove(upload)


class Upload:
    def __init__(self, budget: BodyBudget, http: web.Request, limits: Limits) -> None:
        self.held = 0
        self._budget = budget
        self._content = http.content
        self._declared = http.content_length or 0
        self._limit = limits.all_bodies or max(4 * limits.body, MIN_DEFAULT_BYTES)
        self._seconds = limits.read_seconds
        self._max_body = limits.body
        self._unpacked = 0

    def hold(self, size: int) -> None:
        self._check_room(size)
        self.held += size

    def hold_unpacked(self, size: int) -> None:
        """For what a body's files grow to: their text, or a video's frames."""
        self._unpacked += size
        if self._unpacked > self._max_body:
            message = f"The text and video frames in this request's files are larger than {self._max_body} bytes."
            raise RequestError(message, status=413, code="body_too_large")
        self.hold(size)

    @property
    def is_small(self) -> bool:
        return self.held <= SMALL_BYTES

    async def work(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function whose time grows with the body: on the event loop only if that is small."""
        return function(*arguments) if self.is_small else await compute(function, *arguments)

    @contextlib.asynccontextmanager
    async def arriving(self) -> AsyncIterator[None]:
        """Around the reading of the body, which must neither pause nor trickle."""
        self._check_room(self._declared)
        try:
            async with asyncio.timeout(None) as deadline:
                self._watch(deadline, self._content.total_bytes, self._seconds)
                try:
                    yield
                finally:
                    self._timer.cancel()
        except TimeoutError:
            message = f"The body stopped arriving, or came at less than {MIN_BYTES_A_SECOND} bytes a second."
            raise RequestError(message, status=408, code="body_timeout") from None

    def _check_room(self, size: int) -> None:
        """A call that is alone is within `limits.body`, and trying it again would not help."""
        others = self._budget.held - self.held
        wanted = self.held + size
        if others and wanted > self._limit - others - wanted:
            message = "Other requests hold too much memory for one of this size. Try again shortly."
            raise RequestError(message, status=503, code="overloaded", retry_after=1)

    def _watch(self, deadline: asyncio.Timeout, before: int, seconds_left: float) -> None:
        """Bytes earn time, up to the length of one pause. A check that runs late is our delay, and costs no more."""
        arrived = self._content.total_bytes
        step = self._seconds / _CHECKS
        seconds_left = min(seconds_left + (arrived - before) / MIN_BYTES_A_SECOND, self._seconds)
        if seconds_left <= 0:
            deadline.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(
                step, self._watch, deadline, arrived, seconds_left - step
            )


UPLOAD = web.RequestKey("upload", Upload)
