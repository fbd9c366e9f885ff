"""One commit of a Hugging Face repository, with failures that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from warmslot.errors import SetupError

_LISTING_TIMEOUT_SECONDS = 30


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        with self._explained():
            info = HfApi().model_info(name, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
        self._commit = info.sha
        self._sizes = {file.rfilename: file.size for file in info.siblings or []}
        self.files = list(self._sizes)

    def download(self, file: str) -> Path:
        """Fetch a file into the Hub's cache, where the files of one commit share a folder."""
        if file not in self.files:
            raise SetupError(f"{self.name} is incomplete: it has no {file}.")
        with self._explained():
            fetch = partial(hf_hub_download, self.name, file, revision=self._commit)
            path = Path(fetch())
            # The client trusts its cache, even where a file has since been cut short.
            if self._sizes[file] not in (None, path.stat().st_size):
                path = Path(fetch(force_download=True))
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
