"""Getting a request's images ready, off the event loop."""

import asyncio
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from cachetools import TTLCache

from warmslot.plugin import Attachment, Erasure, Picture, Request
from warmslot_plugins.images import clips, history, payload
from warmslot_plugins.images.cache import Key, MediaCache
from warmslot_plugins.images.errors import ImageError, TooLargeError
from warmslot_plugins.images.fetching import fetch
from warmslot_plugins.images.forms import Place, is_url
from warmslot_plugins.images.mentions import Mention, Shown
from warmslot_plugins.images.settings import MEGABYTE, ImagesSettings
from warmslot_plugins.images.sources import Source
from warmslot_plugins.images.videos import Ffmpeg, Video

DECODERS = 2
"""For all models together. Each may hold a whole decoded image."""
AT_ONCE = 4
"""Images of one request, so that a large album leaves room for others."""
DOWNLOADS = 16
"""Files of one model that are being fetched, or are waiting for a decoder."""
MAX_FAILURES = 1024

_decoders = ThreadPoolExecutor(DECODERS, "images")


class Preparer:
    def __init__(self, settings: ImagesSettings, *, keeps_originals: bool = False) -> None:
        """If it `keeps_originals`, only what had to be scaled down is replaced."""
        self._keeps_originals = keeps_originals
        self._settings = settings
        self._cache = MediaCache(round(settings.cache_megabytes * MEGABYTE))
        self.shown = Shown(self._cache)
        self.ffmpeg = Ffmpeg()
        self._videos = asyncio.Semaphore(DECODERS)
        self._downloads = asyncio.Semaphore(DOWNLOADS)
        self._failures: TTLCache[tuple[str, int], str] = TTLCache(MAX_FAILURES, settings.urls.keep_seconds)

    async def prepare(self, request: Request, places: list[Place], old: Mapping[int, Attachment]) -> None:
        """Fill the places. The first image that is refused ends the work on the others, unless it is `old`.

        Those are listed by the `id` of their place's holder.
        """
        batch = _Batch(request, self._settings, old, keeps_originals=self._keeps_originals)
        waiting = iter(places)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in places[:AT_ONCE]:
                    group.create_task(self._work_through(waiting, batch))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def forget(self, erasure: Erasure) -> None:
        self._cache.forget(erasure)
        for key in [key for key in self._failures if erasure.owns(key[0])]:
            self._failures.pop(key, None)

    async def _work_through(self, places: Iterator[Place], batch: "_Batch") -> None:
        for place in places:
            try:
                if attachment := batch.old.get(id(place.holder)):
                    await self._prepare_old(place, attachment, batch)
                else:
                    batch.add(place, await self._prepared(place, batch.request))
            except ImageError as error:
                raise error.at(place.source.part) from None

    async def _prepare_old(self, place: Place, attachment: Attachment, batch: "_Batch") -> None:
        """A failure is remembered, so that later turns neither wait for it again nor get another prompt."""
        request = batch.request
        key = request.scope, hash((place.source.data, place.message))
        problem = self._failures.get(key)
        if not problem:
            try:
                data = await self._prepared(place, request)
            except ImageError as error:
                problem = self._failures[key] = str(error)
            else:
                batch.add(place, data)
                return
        history.leave_out(attachment, request, f"it {problem}")

    async def _prepared(self, place: Place, request: Request) -> str:
        source = place.source
        if isinstance(source.data, Picture | Video | clips.Audio):
            return source.data
        if not is_url(source.data):
            return await self._from_body(source, request)
        mention = Mention.of(place, request)
        shown = self.shown.find(mention) if mention else None
        if shown:
            return shown
        key = _key(request, source, b"url" + hashlib.sha256(source.data.encode(errors="replace")).digest())
        media = await self._cache.get(key, lambda: self._download(source, request))
        if mention:
            self.shown.add(mention, media, request)
        return media

    async def _from_body(self, source: Source, request: Request) -> str:
        data = source.data
        is_small = len(data) <= payload.PIECE_CHARS
        mark = payload.fingerprint(data) if is_small else await asyncio.to_thread(payload.fingerprint, data)

        async def make() -> tuple[str, float]:
            read = functools.partial(payload.decode, data, self._max_bytes(source))
            return await self._convert(source, read, request), math.inf

        return await self._cache.get(_key(request, source, mark), make)

    async def _download(self, source: Source, request: Request) -> tuple[str, float]:
        async with self._downloads:
            download = await fetch(source.data, self._settings.urls, self._max_bytes(source))
            return await self._convert(source, lambda: download.file, request), download.fresh_seconds

    def _max_bytes(self, source: Source) -> int:
        return self._settings.max_clip_bytes if source.clip else self._settings.max_bytes

    async def _convert(self, source: Source, read: Callable[[], bytes], request: Request) -> str:
        if not source.clip:
            return await self._decode(read, request)
        loop = asyncio.get_running_loop()
        file = await loop.run_in_executor(_decoders, read)
        clips.check(file, source.clip)
        if source.clip == "audio":
            return await loop.run_in_executor(_decoders, clips.measured, file)
        async with self._videos:
            return await self.ffmpeg.bound(file, self._settings)

    async def _decode(self, read: Callable[[], bytes], request: Request) -> Picture:
        def work() -> Picture:
            from warmslot_plugins.images.pixels import normalise

            return normalise(read(), self._settings.max_pixels, self._settings.max_source_pixels)

        picture = await asyncio.get_running_loop().run_in_executor(_decoders, work)
        request.notes["images_decoded"] = request.notes.get("images_decoded", 0) + 1
        return picture


def _key(request: Request, source: Source, mark: bytes) -> Key:
    """The same bytes may be right in one kind of part and wrong in another."""
    return request.scope, (source.clip or "").encode() + mark


class _Batch:
    """A small file can make a large image, and a tag can repeat it, so their sum has a bound of its own."""

    def __init__(
        self, request: Request, settings: ImagesSettings, old: Mapping[int, Attachment], *, keeps_originals: bool
    ) -> None:
        self.request = request
        self.old = old
        self._megabytes = settings.max_total_megabytes
        self._size = 0
        self._minutes = settings.max_audio_minutes
        self._seconds = 0.0
        self._keeps_originals = keeps_originals

    def add(self, place: Place, data: str) -> None:
        self._size += len(data)
        if self._size > self._megabytes * MEGABYTE:
            raise TooLargeError(f"takes the request's prepared images past the limit of {self._megabytes:g} MB")
        if isinstance(data, clips.Audio):
            self._count_audio(data)
        if isinstance(data, Video):
            self.request.hold(data.decoded_bytes)
        for loss in getattr(data, "losses", ()):
            self.request.report_repair(loss, place.source.part)
        if self._keeps_originals and not getattr(data, "is_scaled", False):
            return
        if place.is_bare and isinstance(data, Picture):
            data = Picture(data[data.find(",") + 1 :], data.digest, data.size)
        place.fill(data)

    def _count_audio(self, audio: clips.Audio) -> None:
        self._seconds += audio.seconds
        if self._seconds > 60 * self._minutes:
            problem = f"takes the request's audio past the limit of {self._minutes:g} minutes"
            raise ImageError(problem, "audio_too_long")
