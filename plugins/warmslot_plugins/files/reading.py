"""From a file as a client sends it to its text. The type is read from the bytes."""

import asyncio
import contextlib
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes

import orjson

from warmslot.plugin import JSON, limit_memory
from warmslot_plugins.images import payload
from warmslot_plugins.images.errors import ImageError

_PLAIN_URI = re.compile(r"\s*data:(?![^,]*base64\s*,)[^,]{0,256},", re.IGNORECASE)
_PDF_READER = Path(__file__).with_name("pdf.py")
_PDF_MEMORY = 2 * 1024**3
_SAMPLE_BYTES = 256 * 1024
_WHOLE_LINES = re.compile(rb".*\n\0?", re.DOTALL)


class UnreadableError(Exception):
    """Why a file has no text, as a clause."""


@dataclass
class Document:
    """What a file shows. One of its `scans` stands between each two of its `texts`."""

    room: int
    """Characters that it may still take."""

    texts: list[str] = field(default_factory=lambda: [""])
    scans: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts))

    @property
    def size(self) -> int:
        return sum(map(sys.getsizeof, self.texts + self.scans))

    def write(self, text: str) -> None:
        if self.texts[-1]:
            text = f"\n\n{text}"
        self.texts[-1] += text[: self.room]
        self.room -= len(text)
        if self.room < 0:
            self.leave_out("The rest of the file was")

    def show(self, scan: str) -> None:
        self.scans.append(scan)
        self.texts.append("")

    def leave_out(self, what: str) -> None:
        self.texts[-1] += f"\n[{what} left out.]"
        self.is_whole = False


async def read(data: str, max_characters: int, max_scans: int, seconds: float) -> Document:
    file = await asyncio.to_thread(_decoded, data)
    document = Document(max_characters)
    if file.startswith(b"%PDF-") or (b"%PDF-" in file[:1024] and b"%%EOF" in file[-1024:]):
        pdf = await _read_pdf(file, max_characters, max_scans, seconds)
        await asyncio.to_thread(_write_pages, pdf, document)
    else:
        document.write(await asyncio.to_thread(_plain_text, file))
    return document


def _decoded(data: str) -> bytes:
    if header := _PLAIN_URI.match(data):
        return unquote_to_bytes(data[header.end() :])
    try:
        return payload.decode(data, len(data))
    except ImageError as problem:
        raise UnreadableError(f"it {problem}") from None


def _plain_text(file: bytes) -> str:
    import charset_normalizer

    # A log may have a stray NUL. UTF-16 and programs have many.
    if file.count(0) <= 1 + len(file) // 1000:
        with contextlib.suppress(UnicodeDecodeError):
            return file.decode("utf-8-sig").replace("\0", "\ufffd")
    sample = file[:_SAMPLE_BYTES]
    lines = _WHOLE_LINES.match(sample)
    if lines and sample != file:
        sample = lines[0]  # Half a character would rule its encoding out.
    guess = charset_normalizer.from_bytes(sample).best()
    if not guess or "\0" in str(guess):
        raise UnreadableError("it is neither text nor a PDF")
    # Western text fits several code pages equally well, and charset-normalizer then answers cp1250: £ becomes Ł.
    western = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]).best()
    if western and western.chaos <= guess.chaos and not (guess.bom or guess.multi_byte_usage):
        guess = western
    return file.decode(guess.encoding, "replace").removeprefix("\ufeff")


def _write_pages(pdf: JSON, document: Document) -> None:
    if not any(page["text"] or page["image"] for page in pdf["pages"]):
        raise UnreadableError("the PDF holds no text, and only a model that sees can read a scan")
    for page in pdf["pages"]:
        document.write(f"[Page {page['number']}]\n{page['text']}".rstrip())
        if document.room < 0:
            return
        if page["image"]:
            document.show(page["image"])
        elif page["has_pictures"]:
            document.leave_out("This page's pictures were")
    if pdf["has_more"]:
        document.leave_out("Files or forms that are embedded in this one were")


async def _read_pdf(file: bytes, max_characters: int, max_scans: int, seconds: float) -> JSON:
    pipe = asyncio.subprocess.PIPE
    command = sys.executable, "-P", str(_PDF_READER), str(max_characters), str(max_scans)
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL)
    try:
        limit_memory(process.pid, _PDF_MEMORY)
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
    pdf: JSON = orjson.loads(output)
    return pdf
