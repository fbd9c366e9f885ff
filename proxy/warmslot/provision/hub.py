"""One commit of a Hugging Face repository, with failures that say what to do.

The Hub's client lists the files. It does not fetch them, as it checks no digest and can't resume in a later run.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import ModelInfo, RepoSibling
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from warmslot.errors import SetupError
from warmslot.platform import files
from warmslot.provision import downloads, transfer
from warmslot.provision.files import exclusive
from warmslot.provision.retries import BusyError, RefusedError, TransientError, refusal, retrying
from warmslot.provision.transfer import Content, Link

log = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 30
_STALL_SECONDS = constants.HF_HUB_DOWNLOAD_TIMEOUT


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").absolute()
        try:
            info = retrying(self._list)
            self._commit = info.sha or "main"
            self._listing = {file.rfilename: file for file in info.siblings or []}
        except BusyError:
            raise  # The cache may hold another quantization, or lack the projector, and the choice is kept for good.
        except SetupError as error:
            if not self._read_cache():
                raise
            log.warning("%s\n  Looking among the files in %s instead.", error, self._cache)
        self.files = list(self._listing)

    def _list(self) -> ModelInfo:
        with self._explained():
            return HfApi().model_info(self.name, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)

    def _read_cache(self) -> bool:
        """What llama.cpp or another tool has fetched can be served with no network."""
        with suppress(OSError, ValueError):
            self._commit = (self._cache / "refs" / "main").read_text().strip()
            snapshot = self._cache / "snapshots" / self._commit
            names = (str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf"))
            self._listing = {name: RepoSibling(name) for name in names}
            return bool(self._listing)
        return False

    def download(self, file: str) -> Path:
        """Fetch a file into the Hub's cache, where a commit's folder has a link to each file's blob."""
        if file not in self.files:
            raise SetupError(f"{self.name} is incomplete: it has no {file}.")
        path = self._cache / "snapshots" / self._commit / file
        if ".." in Path(self._commit, file).parts or not path.is_relative_to(self._cache / "snapshots"):
            raise SetupError(f"{self.name} lists {file}, which would lie outside its folder.")
        if self._is_cached(file, path):
            return path
        link = Link(hf_hub_url(self.name, file, revision=self._commit), build_hf_headers(), _STALL_SECONDS)
        content = retrying(lambda: self._content(file, link.url))
        blob = self._cache / "blobs" / (content.digest or f"{self._commit}-{file}".replace("/", "-"))
        # Warmslots with different homes share this cache.
        with exclusive(self._cache.parent / ".locks" / self._cache.name / blob.name):
            is_new = not content.is_in(blob)
            if is_new:
                self._fetch(link, content, blob)
            _point(path, blob)
        if is_new:
            downloads.record(self.name, path)
        return path

    def _is_cached(self, file: str, path: Path) -> bool:
        if not path.exists():
            return False
        listed = self._listing[file]
        size = path.stat().st_size if listed.size is None else listed.size
        digest = _digest(listed, etag=path.resolve().name)  # The cache names a blob by its ETag.
        if Content(path.name, size, digest).is_in(path):
            return True
        log.warning("%s is damaged, and is downloaded again.", file)
        return False

    def _content(self, file: str, url: str) -> Content:
        name = Path(file).name
        listed = self._listing[file]
        if listed.lfs:
            return Content(name, listed.lfs.size, _digest(listed, ""))
        with self._explained():
            found = get_hf_file_metadata(url, timeout=_STALL_SECONDS)
        size = listed.size if found.size is None else found.size
        if size is None:
            raise SetupError(f"The Hub does not give the size of {file}.")
        return Content(name, size, _digest(listed, found.etag or ""))

    def _fetch(self, link: Link, content: Content, blob: Path) -> None:
        downloads.record_partial(self.name, transfer.partial_of(blob))
        try:
            transfer.download(link, content, blob)
        except RefusedError as error:
            raise self._gated() if error.headers.get("X-Error-Code") == "GatedRepo" else error from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise self._gated() from None
        except errors.RepositoryNotFoundError:
            raise SetupError(
                f"The Hub has no repository {self.name}. Check the name; if it is private, set HF_TOKEN."
            ) from None
        except errors.HfHubHTTPError as error:
            answer = error.response
            raise refusal(answer.url.host, self.name, answer.status_code, answer.headers) from None
        except errors.OfflineModeIsEnabled:
            raise SetupError(f"Could not download {self.name}: HF_HUB_OFFLINE is set.") from None
        except Exception as error:  # Transport errors are those of whichever HTTP library the client uses.
            raise TransientError(f"Could not download {self.name}: {str(error) or type(error).__name__}.") from None

    def _gated(self) -> SetupError:
        return SetupError(
            f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
            "and set HF_TOKEN to a token of that account."
        )


def _digest(listed: RepoSibling, etag: str) -> str | None:
    """A large file's SHA-256, or a small one's id in git. A mirror's ETag may be neither."""
    digest = listed.lfs.sha256 if listed.lfs else etag
    length = 40 if digest == listed.blob_id else 64
    return digest if re.fullmatch(f"[0-9a-f]{{{length}}}", digest) else None


def _point(path: Path, blob: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        files.link(path, Path(os.path.relpath(blob, path.parent)))
    except OSError:  # An external disk's file system may have no links.
        blob.replace(path)
