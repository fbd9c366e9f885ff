"""From a file as a client sends it to its text. The type is read from the bytes."""

import asyncio
import re
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes

from warmslot_plugins.images import payload
from warmslot_plugins.images.errors import ImageError

_PLAIN_URI = re.compile(r"\s*data:(?![^,]*base64\s*,)[^,]{0,256},", re.IGNORECASE)
_PDF_READER = Path(__file__).with_name("pdf.py")
_SAMPLE_BYTES = 64 * 1024


class UnreadableError(Exception):
    """Why a file has no text, as a clause."""


async def read(data: str, max_characters: int, seconds: float) -> str:
    file = await asyncio.to_thread(_decoded, data)
    if file.startswith(b"%PDF-") or (b"%PDF-" in file[:1024] and b"%%EOF" in file[-1024:]):
        text = await _pdf_text(file, max_characters, seconds)
    else:
        text = await asyncio.to_thread(_plain_text, file)
    return text if len(text) <= max_characters else f"{text[:max_characters]}\n[The rest of the file was left out.]"


def _decoded(data: str) -> bytes:
    if header := _PLAIN_URI.match(data):
        return unquote_to_bytes(data[header.end() :])
    try:
        return payload.decode(data, len(data))
    except ImageError as problem:
        raise UnreadableError(f"it {problem}") from None


def _plain_text(file: bytes) -> str:
    import charset_normalizer

    if b"\0" not in file:
        try:
            return file.decode("utf-8-sig")
        except UnicodeDecodeError:
            pass
    sample = file[:_SAMPLE_BYTES]
    if not (guess := charset_normalizer.from_bytes(sample).best()) or "\0" in str(guess):
        raise UnreadableError("it is neither text nor a PDF")
    # A text often fits several code pages equally well, of which the Western one is by far the commonest.
    western = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]).best()
    if western and western.chaos <= guess.chaos and not (guess.bom or guess.multi_byte_usage):
        guess = western
    return file.decode(guess.encoding, "replace").removeprefix("\ufeff")


async def _pdf_text(file: bytes, max_characters: int, seconds: float) -> str:
    pipe = asyncio.subprocess.PIPE
    command = sys.executable, "-P", str(_PDF_READER), str(max_characters)
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL)
    try:
        async with asyncio.timeout(seconds):
            output, _ = await process.communicate(file)
    except TimeoutError:
        raise UnreadableError(f"the PDF takes over {seconds:g} seconds to read") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise UnreadableError("the PDF is damaged, or needs a password")
    if not output:
        raise UnreadableError("the PDF holds no text, as is usual for a scan")
    return output.decode()
