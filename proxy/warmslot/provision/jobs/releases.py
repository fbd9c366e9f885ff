"""llama.cpp's releases, on GitHub or a mirror: what they hold, and verified downloads."""

import asyncio
import hashlib
import io
import os
import re
from dataclasses import dataclass
from urllib.parse import urljoin

import aiohttp
from pydantic import BaseModel, ValidationError

from warmslot.errors import SetupError
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import LATEST, TESTED_TAG
from warmslot.provision.jobs import known_releases

API = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
DOWNLOADS = "https://github.com/ggml-org/llama.cpp/releases/download"
MIRROR_VARIABLE = "WARMSLOT_RELEASES_URL"
# A first run waits for these before it falls back, so they are short, and nothing is tried twice.
TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=30)
MAX_LISTING_BYTES = 4 * 1024**2
MAX_ASSET_BYTES = 4 * 1024**3
# A `v` release has no programs, only this file, which names the `b` release of the same commit.
_POINTER = "nightly-tag.txt"
_MAX_POINTER_BYTES = 1024


class Asset(BaseModel, frozen=True):
    name: str
    size: int
    browser_download_url: str
    digest: str | None = None

    @property
    def sha256(self) -> str:
        match = re.fullmatch(r"sha256:([0-9a-f]{64})", self.digest or "")
        if not match:
            raise SetupError(f"The release gives no SHA-256 for {self.name}, so it can't be verified.")
        return match[1]


class _Listing(BaseModel):
    assets: list[Asset]


@dataclass(frozen=True)
class Release:
    tag: str
    assets: dict[str, Asset]
    url: str
    """What the assets' addresses are relative to."""

    def download(self, asset: Asset, file: io.BufferedIOBase, limit: int = MAX_ASSET_BYTES) -> None:
        """Write the asset to an empty file, check it, and rewind the file."""
        expected = asset.sha256
        if asset.size > limit:
            raise SetupError(f"{asset.name} has {asset.size:,} bytes, and the limit is {limit:,}.")
        _get(urljoin(self.url, asset.browser_download_url), file, asset.size)
        if file.tell() < asset.size:
            raise SetupError(f"The download of {asset.name} ended after {file.tell():,} of {asset.size:,} bytes.")
        file.seek(0)
        found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != expected:
            raise SetupError(f"The SHA-256 of {asset.name} is {found}, and should be {expected}.")
        file.seek(0)


def find(tag: str) -> Release:
    """The `b` release that `tag` stands for."""
    if mirror := os.environ.get(MIRROR_VARIABLE):
        return _resolve(mirror.rstrip("/"), tag)
    is_older = tag.startswith("b") and builds.version_of(tag) < builds.version_of(TESTED_TAG)
    if not is_older and (requirement := builds.unmet_requirement()):
        raise SetupError(f"llama.cpp's releases need {requirement}. {builds.BUILD_SCRIPT} builds one that runs here.")
    # Its files are known, which spares a first run the API, whose rate limit is shared by everyone behind one address.
    return _tested_release() if tag == TESTED_TAG else _resolve(API, tag)


def _tested_release() -> Release:
    assets = {
        name: Asset(name=name, size=size, browser_download_url=name, digest=f"sha256:{sha256}")
        for name, (size, sha256) in known_releases.FILES.items()
    }
    return Release(TESTED_TAG, assets, f"{DOWNLOADS}/{TESTED_TAG}/")


def _resolve(api: str, tag: str) -> Release:
    release = _list(api, tag)
    if tag.startswith("b"):
        return release
    pointer = release.assets.get(_POINTER)
    if not pointer:
        raise SetupError(f"The release {tag} has no {_POINTER} to name its build. Name a bNNNN tag instead.")
    text = io.BytesIO()
    release.download(pointer, text, _MAX_POINTER_BYTES)
    build = text.read().strip()
    if not re.fullmatch(rb"b\d{1,9}", build):
        raise SetupError(f"The {_POINTER} of {tag} does not name a build.")
    return find(build.decode())


def _list(api: str, tag: str) -> Release:
    url = f"{api}/{LATEST}" if tag == LATEST else f"{api}/tags/{tag}"
    token = os.environ.get("GITHUB_TOKEN") if api == API else None
    body = io.BytesIO()
    try:
        _get(url, body, MAX_LISTING_BYTES, token)
        listing = _Listing.model_validate_json(body.getvalue())
    except _NotFoundError:
        raise SetupError(f"There is no release {tag} at {api}.") from None
    except ValidationError:
        raise SetupError(f"{url} does not answer as GitHub's release API does.") from None
    return Release(tag, {asset.name: asset for asset in listing.assets}, url)


class _NotFoundError(SetupError):
    pass


def _get(url: str, file: io.BufferedIOBase, limit: int, token: str | None = None) -> None:
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})

    async def stream() -> None:
        async with (
            aiohttp.ClientSession(timeout=TIMEOUT, trust_env=True, auto_decompress=False) as session,
            session.get(url, headers=headers) as response,
        ):
            _check_status(url, response)
            async for chunk in response.content.iter_any():
                if file.tell() + len(chunk) > limit:
                    raise SetupError(f"{url} sent more than the {limit:,} bytes expected.")
                file.write(chunk)

    try:
        asyncio.run(stream())
    except aiohttp.ClientPayloadError:
        raise SetupError(f"The download of {url} ended after {file.tell():,} bytes.") from None
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise SetupError(f"{url} is not an HTTP address. Check {MIRROR_VARIABLE}.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"Could not fetch {url}: {str(error) or type(error).__name__}") from None


def _check_status(url: str, response: aiohttp.ClientResponse) -> None:
    status = response.status
    headers = response.headers
    if status == 429 or (status == 403 and (headers.get("X-RateLimit-Remaining") == "0" or "Retry-After" in headers)):
        raise SetupError(f"The rate limit of {response.url.host} is used up. Try later, or set GITHUB_TOKEN.")
    if status != 200:
        hint = " Check GITHUB_TOKEN." if status == 401 and url.startswith(API) else ""
        raise (_NotFoundError if status == 404 else SetupError)(f"{url} answered HTTP {status}.{hint}")
