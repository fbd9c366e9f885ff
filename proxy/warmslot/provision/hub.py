"""One commit of a Hugging Face repository, with failures that say what to do."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.hf_api import RepoSibling

from warmslot.errors import SetupError
from warmslot.provision import downloads

log = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 30
# A blob that several repositories share could not be removed as ours.
vars(constants)["HF_HUB_DISABLE_SHARED_BLOBS"] = True


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        try:
            with self._explained():
                info = HfApi().model_info(name, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
            self._commit = info.sha
            self._listing = {file.rfilename: file for file in info.siblings or []}
        except SetupError as error:
            if not self._read_cache():
                raise
            log.warning("%s\n  Looking among the files in %s instead.", error, self._cache)
        self.files = list(self._listing)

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
        """Fetch a file into the Hub's cache, where the files of one commit share a folder."""
        if file not in self.files:
            raise SetupError(f"{self.name} is incomplete: it has no {file}.")
        with self._explained():
            fetch = partial(hf_hub_download, self.name, file, revision=self._commit)
            earlier = {path.resolve() for path in self._cache.rglob("*") if path.is_file()}
            path = Path(fetch())
            # The client checks no digest, and trusts its cache even where a file has since been cut short.
            if not _is_intact(path, self._listing[file]):
                log.warning("%s is damaged, and is downloaded again.", file)
                path = Path(fetch(force_download=True))
                if not _is_intact(path, self._listing[file]):
                    path.resolve().unlink()
                    path.unlink(missing_ok=True)
                    raise ValueError(f"{file} does not have the SHA-256 that the Hub gives, after a second try too.")
        if path.resolve() not in earlier:
            downloads.record(self.name, path.absolute())
        return path.absolute()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise SetupError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "and set HF_TOKEN to a token of that account."
            ) from None
        except errors.RepositoryNotFoundError:
            raise SetupError(
                f"The Hub has no repository {self.name}. Check the name; if it is private, set HF_TOKEN."
            ) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            raise SetupError(f"Could not download {self.name}: the Hub answered HTTP {status}.") from None
        except Exception as error:  # Transport errors are those of whichever HTTP library the client uses.
            raise SetupError(f"Could not download {self.name}: {str(error) or type(error).__name__}") from None


def _is_intact(path: Path, listed: RepoSibling) -> bool:
    """The cache names a blob by its ETag: a large file's SHA-256, or a small one's id in git."""
    size = path.stat().st_size
    if listed.size not in (None, size):
        return False
    expected = listed.lfs.sha256 if listed.lfs else path.resolve().name
    if re.fullmatch("[0-9a-f]{64}", expected):
        digest = hashlib.sha256()
    elif expected == listed.blob_id:
        digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    else:
        return True
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected
