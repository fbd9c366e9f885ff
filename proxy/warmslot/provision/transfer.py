"""Downloads that resume, retry and are verified. Models and servers both come this way."""

import asyncio
import hashlib
import logging
import os
import shutil
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import aiohttp
import truststore
from rich.filesize import decimal

from warmslot.errors import SetupError
from warmslot.provision import progress
from warmslot.provision.retries import TransientError, refusal, retrying

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5
RANGE_BYTES = 10 * 1000**3
"""The most that one request asks for. The Hub's client says that its CDN sends no more than 50 GB at once."""
_BLOCK_BYTES = 1024**2


@dataclass(frozen=True)
class Link:
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    """They may hold a token, so no host that a redirect leads to gets them."""
    stall_seconds: float = 30


@dataclass(frozen=True)
class Content:
    """What a file should hold."""

    name: str
    size: int
    digest: str | None
    """Its SHA-256, or its id in git. With none, only the size is checked."""

    @property
    def has_git_id(self) -> bool:
        return len(self.digest or "") == 40

    def is_in(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return self.digest is None or self.hash_of(file).hexdigest() == self.digest

    def hash_of(self, file: BinaryIO) -> "hashlib._Hash":
        """Of as much as the file holds so far."""
        digest = hashlib.sha256()
        if self.has_git_id:
            digest = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        if not file.seek(0, os.SEEK_END):
            return digest
        file.seek(0)
        with progress.shown(f"Checking {self.name}", 0, self.size) as update:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                update(file.tell())
        return digest


def read(link: Link, limit: int) -> bytes:
    """A small answer, whose size is not known beforehand."""

    async def attempt() -> bytes:
        body = bytearray()
        async with _get(link, link.url) as response:
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise SetupError(f"{link.url} sent more than the {limit:,} bytes expected.")
        return bytes(body)

    return retrying(lambda: asyncio.run(attempt()))


def partial_of(target: Path) -> Path:
    """Where a download stays until it is verified, and where the next run finds one that was stopped."""
    return target.with_name(f"{target.name}.partial")


def download(link: Link, content: Content, target: Path) -> None:
    """Use it under `files.exclusive`. The target's name must stand for the content, as a digest does."""
    partial = partial_of(target)
    partial.parent.mkdir(parents=True, exist_ok=True)
    for is_last_try in (False, True):
        with partial.open("a+b") as file:
            found = _Download(link, content, file).finish()
        if content.digest in (None, found):
            partial.replace(target)
            return
        partial.unlink()
        if not is_last_try:
            log.warning("%s is damaged, and is downloaded again.", content.name)
    kind = "git id" if content.has_git_id else "SHA-256"
    raise TransientError(f"{content.name} came damaged twice. Its {kind} is {found}, and should be {content.digest}.")


def check_space(folder: Path, size: int, name: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise SetupError(f"{name} needs {size / 1e6:,.0f} MB in {folder}, and {free / 1e6:,.0f} MB are free.")


class _Download:
    """It only ever appends to its file, so no failure loses what has come, and the hash can keep pace."""

    def __init__(self, link: Link, content: Content, file: BinaryIO) -> None:
        self._link = link
        self._content = content
        self._file = file
        if file.tell() > content.size:
            file.truncate(0)
        self._hash = content.hash_of(file)

    def finish(self) -> str:
        """Fetch what the file lacks, and give the digest of the whole."""
        file = self._file
        content = self._content
        check_space(Path(file.name).parent, content.size - file.tell(), content.name)
        if file.tell():
            log.info("Resuming %s at %s of %s", content.name, decimal(file.tell()), decimal(content.size))
        while file.tell() < content.size:
            retrying(lambda: asyncio.run(self._fetch_range()), progress=file.tell)
        file.flush()
        os.fsync(file.fileno())
        return self._hash.hexdigest()

    async def _fetch_range(self) -> None:
        name = self._content.name
        size = self._content.size
        start = self._file.tell()
        end = min(start + RANGE_BYTES, size)
        async with _get(self._link, name, {"Range": f"bytes={start}-{end - 1}"}) as response:
            position = self._start_of(response)
            with progress.shown(name, position, size) as update:
                async for chunk in response.content.iter_any():
                    if position + len(chunk) > size:
                        raise TransientError(f"The host sent more than the {size:,} bytes of {name}.")
                    # A host that ignores `Range` sends again what is here already.
                    self._append(chunk[max(self._file.tell() - position, 0) :])
                    position += len(chunk)
                    update(position)
        if self._file.tell() < end:
            raise TransientError(f"The download of {name} ended after {position:,} of {size:,} bytes.")

    def _start_of(self, response: aiohttp.ClientResponse) -> int:
        """Where in the file the body begins. A network's sign-in page must not be taken for the rest of it."""
        name = self._content.name
        size = self._content.size
        if response.status == 206:
            sent = response.headers.get("Content-Range", "")
            if not (sent.startswith(f"bytes {self._file.tell()}-") and sent.endswith((f"/{size}", "/*"))):
                raise TransientError(f"{name} has {size:,} bytes, but the host sent the range {sent!r}.")
            return self._file.tell()
        if response.content_length not in (None, size):
            raise TransientError(f"{name} has {size:,} bytes, but the host offers {response.content_length:,}.")
        return 0

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._hash.update(data)


@asynccontextmanager
async def _get(link: Link, what: str, headers: Mapping[str, str] = {}) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with _session(link) as session, session.get(link.url, headers=headers) as response:
            if response.status not in (200, 206):
                raise refusal(response.url.host or "The host", what, response.status, response.headers)
            yield response
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise SetupError(f"{link.url} is not an HTTP address.") from None
    except aiohttp.ClientPayloadError:
        raise TransientError(f"The download of {what} was cut off.") from None
    except aiohttp.SocketTimeoutError:
        raise TransientError(f"Could not fetch {what}: nothing came for {link.stall_seconds:g} s.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TransientError(f"Could not fetch {what}: {str(error) or type(error).__name__}.") from None


def _session(link: Link) -> aiohttp.ClientSession:
    # As headers of the request, a token would clash with an entry in ~/.netrc, and aiohttp would raise.
    async def add_headers(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        origins.append(request.url.origin())
        if origins[-1] == origins[0]:
            request.headers.update(link.headers)
        return await send(request)

    origins: list[object] = []
    # Python from python.org has no certificates on a Mac, so the system's are used, and those of SSL_CERT_FILE.
    certificates = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    certificates.load_default_certs()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=certificates),
        headers={"Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=link.stall_seconds),
        middlewares=[add_headers],
        trust_env=True,
        auto_decompress=False,
        requote_redirect_url=False,  # A CDN's address is signed as it is spelled.
        read_bufsize=_BLOCK_BYTES,
    )
