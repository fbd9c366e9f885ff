"""llama.cpp's releases, on GitHub or a mirror: what they hold, and verified downloads."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

from pydantic import BaseModel, ValidationError

from warmslot.errors import SetupError
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import LATEST, TESTED_TAG
from warmslot.provision import transfer
from warmslot.provision.installs import MIRROR_VARIABLE
from warmslot.provision.jobs import known_releases
from warmslot.provision.retries import BusyError, RefusedError
from warmslot.provision.transfer import Content, Link

API = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
DOWNLOADS = "https://github.com/ggml-org/llama.cpp/releases/download"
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

    def download(self, asset: Asset, folder: Path, limit: int = MAX_ASSET_BYTES) -> Path:
        """Give the verified file. Whatever an earlier call left of it in `folder` is not fetched again."""
        content = Content(asset.name, asset.size, asset.sha256)
        if asset.size > limit:
            raise SetupError(f"{asset.name} has {asset.size:,} bytes, and the limit is {limit:,}.")
        target = folder / asset.sha256
        if not content.is_in(target):
            transfer.download(Link(urljoin(self.url, asset.browser_download_url)), content, target)
        return target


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
    with tempfile.TemporaryDirectory() as folder:
        build = release.download(pointer, Path(folder), _MAX_POINTER_BYTES).read_bytes().strip()
    if not re.fullmatch(rb"b\d{1,9}", build):
        raise SetupError(f"The {_POINTER} of {tag} does not name a build.")
    return find(build.decode())


def _list(api: str, tag: str) -> Release:
    url = f"{api}/{LATEST}" if tag == LATEST else f"{api}/tags/{tag}"
    token = os.environ.get("GITHUB_TOKEN") if api == API else None
    link = Link(url, {"Authorization": f"Bearer {token}"} if token else {})
    try:
        listing = _Listing.model_validate_json(transfer.read(link, MAX_LISTING_BYTES))
    except (BusyError, RefusedError) as error:
        if isinstance(error, RefusedError) and error.status == 404:
            raise SetupError(f"There is no release {tag} at {api}.") from None
        if api == API:
            error.args = (f"{error} {'Check GITHUB_TOKEN.' if token else 'Setting GITHUB_TOKEN may help.'}",)
        raise
    except ValidationError:
        raise SetupError(f"{url} does not answer as GitHub's release API does.") from None
    return Release(tag, {asset.name: asset for asset in listing.assets}, url)
