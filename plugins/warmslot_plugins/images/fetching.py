"""Fetching an image for a client, who must not reach through Warmslot what it could not reach itself."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from pathlib import Path

import aiohttp
from aiohttp.abc import AbstractResolver

from warmslot_plugins.images.errors import ImageError
from warmslot_plugins.images.payload import too_many_bytes
from warmslot_plugins.images.settings import UrlSettings

MAX_URL_CHARS = 8192
_HEADERS = {"Accept": "image/*, */*;q=0.8", "Accept-Encoding": "identity", "User-Agent": "warmslot"}
_MAX_AGE = re.compile(r'(?:^|[\s,])max-age="?(\d{0,12})')
_HEURISTIC_SHARE = 0.1
"""Of the time since a file last changed, for which HTTP suggests taking it for fresh."""
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Older Pythons take most of the first for public. The second is Azure's address for its own agents.
_SPECIAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


@dataclass(frozen=True, slots=True)
class Download:
    file: bytes

    fresh_seconds: float
    """How long the URL may be taken to name this file."""


class _Gate:
    """Judges each socket's own address, so that no spelling, second DNS answer or redirect gets past."""

    def __init__(self, settings: UrlSettings) -> None:
        self._allowed = settings.allow
        self.refused_last = False

    def __call__(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        self.refused_last = not may_reach(address[0], self._allowed)
        if self.refused_last:
            raise PermissionError("not a public address")
        return socket.socket(family, kind, protocol)


async def fetch(url: str, settings: UrlSettings, max_bytes: int, resolver: AbstractResolver | None = None) -> Download:
    url = url.strip()
    if settings.folder and url.startswith("file://"):
        file = await asyncio.to_thread(_read_file, settings.folder, url.removeprefix("file://"), max_bytes)
        return Download(file, fresh_seconds=0)
    if not url[:8].lower().startswith(("http://", "https://")):
        raise _refused("is a URL of a kind that is not fetched: use http, https or a data URI")
    if not settings.fetch:
        raise _refused("is a URL, and this server fetches none: send the file as a data URI")
    if len(url) > MAX_URL_CHARS:
        raise _refused(f"is a URL of more than {MAX_URL_CHARS} characters")
    gate = _Gate(settings)
    connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=gate, happy_eyeballs_delay=None)
    try:
        async with (
            asyncio.timeout(settings.seconds),
            aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session,
            session.get(url, max_redirects=settings.redirects + 1) as response,
        ):
            return Download(await _read(response, max_bytes), _fresh_seconds(response, settings))
    except TimeoutError:
        raise _failed(f"it took more than {settings.seconds:g} seconds") from None
    except aiohttp.TooManyRedirects:
        raise _failed(f"it redirects more than {settings.redirects} times") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if gate.refused_last:
            raise _refused("leads to an address that is not public, and is not in `images.urls.allow`") from None
        raise _failed(_cause(error)) from None


def _read_file(folder: Path, name: str, max_bytes: int) -> bytes:
    """One refusal serves for all, so that nobody learns what lies outside the folder."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = (folder / name.lstrip("/")).resolve()
        if ".." not in Path(name).parts and path.is_relative_to(folder.resolve()) and path.is_file():
            if path.stat().st_size > max_bytes:
                raise too_many_bytes(max_bytes)
            return path.read_bytes()
    raise _failed("the media folder has no such file")


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise _failed(f"its server answered with status {response.status}")
    if (response.content_length or 0) > max_bytes:
        raise too_many_bytes(max_bytes)
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > max_bytes:
            raise too_many_bytes(max_bytes)
    return bytes(data)


def _fresh_seconds(response: aiohttp.ClientResponse, settings: UrlSettings) -> float:
    """A redirect that may change ends the freshness of what it leads to."""
    steps = [step for step in response.history if step.status not in (301, 308) or "Cache-Control" in step.headers]
    return min(settings.keep_seconds, *map(_lifetime, [*steps, response]))


def _lifetime(response: aiohttp.ClientResponse) -> float:
    """By HTTP's caching headers. An answer that has none, or malformed ones, may change at any time."""
    headers = response.headers
    control = ",".join(headers.getall("Cache-Control", ())).lower()
    if "no-store" in control or "no-cache" in control or headers.get("Pragma") == "no-cache":
        return 0
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        age = int(headers.get("Age", 0))
        if max_age := _MAX_AGE.search(control):
            return int(max_age[1]) - age
        now = _time(headers["Date"]) if "Date" in headers else time.time()
        if "Expires" in headers:
            return _time(headers["Expires"]) - now - age
        return _HEURISTIC_SHARE * (now - _time(headers["Last-Modified"])) - age
    return 0


def _time(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


def _cause(error: Exception) -> str:
    """In our own words: the error's may quote what another server said."""
    causes: dict[type[Exception], str] = {
        aiohttp.RedirectClientError: "it redirects to something that is not an http(s) URL",
        aiohttp.ClientConnectorDNSError: "its host's name is not known",
        aiohttp.ClientSSLError: "its server's certificate or encryption was not accepted",
        aiohttp.ClientConnectorError: "its server can't be reached",
        ValueError: "the URL is malformed",
    }
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), "its server broke off")


def _refused(problem: str) -> ImageError:
    return ImageError(problem, "image_url_refused")


def _failed(cause: str) -> ImageError:
    return ImageError(f"could not be fetched: {cause}", "image_url_failed")


def may_reach(host: str, allowed: Iterable[IPv4Network | IPv6Network]) -> bool:
    """Public addresses, and those in `allowed`. Anything but a plain numeric address is refused."""
    try:
        address = _unwrapped(ip_address(host))
    except ValueError:
        return False
    if any(address in network for network in allowed):
        return True
    if isinstance(address, IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and not address.is_multicast and not any(address in network for network in _SPECIAL)


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
