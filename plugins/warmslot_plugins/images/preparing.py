"""Getting a request's images ready, off the event loop."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from cachetools import TTLCache

from warmslot.plugin import Attachment, Picture, Request
from warmslot_plugins.images import clips, history, payload
from warmslot_plugins.images.cache import MediaCache
from warmslot_plugins.images.errors import ImageError, TooLargeError
from warmslot_plugins.images.fetching import fetch
from warmslot_plugins.images.forms import Place, Source, is_url
from warmslot_plugins.images.settings import MEGABYTE, ImagesSettings

DECODERS = 2
"""For all models together. Each may hold a whole decoded image."""
AT_ONCE = 4
"""Images of one request, so that a large album leaves room for others."""
DOWNLOADS = 16
"""Files of one model that are being fetched, or are waiting for a decoder."""
MAX_FAILURES = 1024

_decoders = ThreadPoolExecutor(DECODERS, "images")


class Preparer:
    def __init__(self, settings: ImagesSettings) -> None:
        self._settings = settings
        self._cache = MediaCache(round(settings.cache_megabytes * MEGABYTE))
        self._downloads = asyncio.Semaphore(DOWNLOADS)
        self._failures: TTLCache[tuple[str, int], str] = TTLCache(MAX_FAILURES, settings.urls.keep_seconds)

    async def prepare(self, request: Request, places: list[Place], old: Mapping[int, Attachment]) -> None:
        """Fill the places. The first image that is refused ends the work on the others, unless it is `old`.

        Those are listed by the `id` of their place's holder.
        """
        batch, waiting = _Batch(request, self._settings, old), iter(places)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in places[:AT_ONCE]:
                    group.create_task(self._work_through(waiting, batch))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _work_through(self, places: Iterator[Place], batch: "_Batch") -> None:
        for place in places:
            source = place.source
            if batch.request.kind == "completion" and clips.is_clip(source.data):
                continue
            try:
                if attachment := batch.old.get(id(place.holder)):
                    await self._prepare_old(place, attachment, batch)
                else:
                    batch.add(place, await self._prepared(source, batch.request))
            except ImageError as error:
                raise error.at(source.part) from None

    async def _prepare_old(self, place: Place, attachment: Attachment, batch: "_Batch") -> None:
        """A failure is remembered, so that later turns neither wait for it again nor get another prompt."""
        source, request = place.source, batch.request
        if not (problem := self._failures and self._failures.get((request.scope, hash(source.data)))):
            try:
                data = await self._prepared(source, request)
            except ImageError as error:
                problem = self._failures[request.scope, hash(source.data)] = str(error)
            else:
                batch.add(place, data)
                return
        history.leave_out(attachment, request, f"it {problem}")

    async def _prepared(self, source: Source, request: Request) -> str:
        data, settings = source.data, self._settings
        if isinstance(data, Picture):
            return data
        # The same bytes may be right in one kind of part and wrong in another.
        kind, max_bytes = (source.clip.encode(), settings.max_clip_bytes) if source.clip else (b"", settings.max_bytes)
        if is_url(data):
            key = request.scope, kind + b"url" + hashlib.sha256(data.encode(errors="replace")).digest()
            make = functools.partial(self._download, source, max_bytes, request)
            return await self._cache.get(key, make, settings.urls.keep_seconds)
        is_small = len(data) <= payload.PIECE_CHARS
        mark = payload.fingerprint(data) if is_small else await asyncio.to_thread(payload.fingerprint, data)
        read = functools.partial(payload.decode, data, max_bytes)
        return await self._cache.get((request.scope, kind + mark), lambda: self._convert(source, read, request))

    async def _download(self, source: Source, max_bytes: int, request: Request) -> str:
        async with self._downloads:
            file = await fetch(source.data, self._settings.urls, max_bytes)
            return await self._convert(source, lambda: file, request)

    async def _convert(self, source: Source, read: Callable[[], bytes], request: Request) -> str:
        if kind := source.clip:
            return await asyncio.get_running_loop().run_in_executor(_decoders, lambda: clips.encode(read(), kind))
        return await self._decode(read, request)

    async def _decode(self, read: Callable[[], bytes], request: Request) -> Picture:
        def work() -> Picture:
            from warmslot_plugins.images.pixels import normalise

            return normalise(read(), self._settings.max_pixels, self._settings.max_source_pixels)

        picture = await asyncio.get_running_loop().run_in_executor(_decoders, work)
        request.notes["images_decoded"] = request.notes.get("images_decoded", 0) + 1
        return picture


class _Batch:
    """A small file can make a large image, and a tag can repeat it, so their sum has a bound of its own."""

    def __init__(self, request: Request, settings: ImagesSettings, old: Mapping[int, Attachment]) -> None:
        self.request = request
        self.old = old
        self._megabytes = settings.max_total_megabytes
        self._size = 0

    def add(self, place: Place, data: str) -> None:
        self._size += len(data)
        if self._size > self._megabytes * MEGABYTE:
            raise TooLargeError(f"takes the request's prepared images past the limit of {self._megabytes:g} MB")
        if self.request.kind == "completion" and isinstance(data, Picture):  # The native form takes no data URI.
            data = Picture(data[data.find(",") + 1 :], data.digest, data.size)
        place.fill(data)
