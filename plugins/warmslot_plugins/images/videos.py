"""Bounding a video. The server holds all its frames decoded, and a small file can have any number of any size."""

import asyncio
import contextlib
import itertools
import math
import re
import shutil
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from dataclasses import dataclass
from typing import IO, Self

from warmslot.plugin import Launch
from warmslot_plugins.images import clips
from warmslot_plugins.images.errors import ImageError, TooLargeError
from warmslot_plugins.images.settings import MEGABYTE, ImagesSettings

SECONDS = 60
"""For one run of ffmpeg."""
SERVER_FPS = 4.0
_PIXEL_BYTES = 3
_INPUT = ("-loglevel", "quiet", "-read_ahead_limit", "-1", "-i", "cache:pipe:0")
_FACTS = ("-select_streams", "v:0", "-show_entries", "stream=width,height", "-of", "default=nw=1")


class Video(str):
    """In base64."""

    decoded_bytes = 0
    losses: tuple[str, ...] = ()
    is_scaled = False

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Ffmpeg:
    """The programs that the server decodes with, run as it runs them."""

    folder: str | None = None
    fps: float = SERVER_FPS
    is_local: bool = False

    @classmethod
    def of_server(cls, launch: Launch) -> Self:
        values = dict(itertools.pairwise(launch.args))
        fps = SERVER_FPS
        with contextlib.suppress(KeyError, ValueError):  # The server itself refuses a malformed flag.
            fps = float(values["--video-fps"])
        return cls(values.get("--video-ffmpeg-dir") or launch.env.get("PATH"), fps, is_local=True)

    async def bound(self, file: bytes, settings: ImagesSettings) -> Video:
        """The video, scaled down where its frames would take too much."""
        pixels = await self._frame_pixels(file)
        if not pixels and self.is_local:  # Nor can the server read it, and it says why.
            return await _encoded(file, 0)
        if not pixels:
            raise ImageError("is a damaged video, or ffmpeg is not installed here to measure it", "invalid_video")
        if pixels > settings.max_source_pixels:
            raise TooLargeError(f"has frames of more than the limit of {settings.max_source_pixels} pixels")
        room = round(settings.max_video_megabytes * MEGABYTE)
        if pixels <= settings.max_pixels:
            most = min(room, settings.max_images * pixels * _PIXEL_BYTES)
            size = await self._decoded_bytes(file, [], most)
            if size <= most:
                return await _encoded(file, size)
        # A header's duration may be wrong or missing, so the frames are counted, at one pixel each.
        frames = await self._decoded_bytes(file, ["scale=1:1"], settings.max_images * _PIXEL_BYTES) / _PIXEL_BYTES
        if frames > settings.max_images:
            limit = f"{settings.max_images} frames, at {self.fps:g} a second"
            raise TooLargeError(f"is a video of more than {limit}: send a shorter one")
        wanted = min(settings.max_pixels, room / _PIXEL_BYTES / (frames + 1))
        file = await self._shrink(file, math.sqrt(wanted / pixels), settings)
        size = await self._decoded_bytes(file, [], room)
        if not 0 < size <= room:
            raise TooLargeError(f"is a video that could not be scaled down to {settings.max_video_megabytes:g} MB")
        video = await _encoded(file, size)
        video.losses = ("video_shrunk",)
        video.is_scaled = True
        return video

    async def _frame_pixels(self, file: bytes) -> int:
        facts = await self._run("ffprobe", [*_INPUT, *_FACTS], file, MEGABYTE)
        sides = re.search(rb"width=(\d+)\s+height=(\d+)", facts)
        return int(sides[1]) * int(sides[2]) if sides else 0

    async def _decoded_bytes(self, file: bytes, filters: list[str], most: int) -> int:
        return len(await self._ffmpeg(file, filters, ["-f", "rawvideo", "-pix_fmt", "rgb24"], most))

    async def _shrink(self, file: bytes, scale: float, settings: ImagesSettings) -> bytes:
        size = f"scale=max(2\\,trunc(iw*{scale:f}/2)*2):max(2\\,trunc(ih*{scale:f}/2)*2)"
        output = ["-frames:v", str(settings.max_images + 1), "-an", "-sn", "-c:v", "mjpeg", "-q:v", "3"]
        # Without `bitexact` the file has a random id, and would look new to the cache each time.
        output += ["-map_metadata", "-1", "-fflags", "+bitexact", "-f", "matroska"]
        return await self._ffmpeg(file, [size], output, settings.max_clip_bytes)

    async def _ffmpeg(self, file: bytes, filters: list[str], output: list[str], most: int) -> bytes:
        if self.fps > 0:
            filters = [f"fps={self.fps:f}", *filters]
        arguments = ["-nostdin", *_INPUT, "-vf", ",".join(filters) or "null", *output, "pipe:1"]
        return await self._run("ffmpeg", arguments, file, most)

    async def _run(self, name: str, arguments: list[str], file: bytes, most: int) -> bytes:
        """The program's output, of which one byte more than `most` is read. Nothing, if it is not installed."""
        program = shutil.which(name, path=self.folder)
        if not program:
            return b""
        with await asyncio.to_thread(_stored, file) as stdin:
            process = await asyncio.create_subprocess_exec(
                program, *arguments, stdin=stdin, stdout=PIPE, stderr=DEVNULL
            )
        assert process.stdout
        try:
            async with asyncio.timeout(SECONDS):
                return await process.stdout.readexactly(most + 1)
        except asyncio.IncompleteReadError as ended:
            return ended.partial
        except TimeoutError:
            raise TooLargeError(f"is a video that takes over {SECONDS} seconds to decode") from None
        finally:
            if not process.stdout.at_eof():
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
            await process.communicate()


async def _encoded(file: bytes, decoded_bytes: int) -> Video:
    video = Video(await asyncio.to_thread(clips.encode, file))
    video.decoded_bytes = decoded_bytes
    return video


def _stored(file: bytes) -> IO[bytes]:
    stored = tempfile.TemporaryFile()  # noqa: SIM115
    stored.write(file)
    stored.seek(0)
    return stored
