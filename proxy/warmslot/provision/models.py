"""From the name of a model to files on this machine."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmslot.config.reference import HubReference, is_on_hub, parse_reference
from warmslot.config.values import NO_PROJECTOR
from warmslot.errors import SetupError
from warmslot.provision import gguf_files, store
from warmslot.provision.child import run_job
from warmslot.provision.gguf_files import Role
from warmslot.provision.retries import TransientError
from warmslot.provision.store import Receipt

log = logging.getLogger(__name__)

DEFAULT_NAME = "qwen3-1.7b"
DEFAULT = "hf:Qwen/Qwen3-1.7B-GGUF:Q8_0"
FALLBACK_NAME = "smollm2-360m-instruct"
FALLBACK = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
_RETRY_DEFAULT_SECONDS = 24 * 60 * 60


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    mmproj: Path | None


def fetch_model(model: str, mmproj: str | None = None) -> ModelFiles:
    """Resolve a model and its projector, each a path or `hf:ORG/REPO[:QUANT]`.

    With no `mmproj`, a model from the Hub brings its repository's projector if there is one.
    """
    if mmproj == NO_PROJECTOR:
        return ModelFiles(_resolve(model, Role.MODEL), None)
    # The projector first: it is the smaller, so a mistake in its name shows before the long download.
    projector = _resolve(mmproj, Role.PROJECTOR) if mmproj else None
    weights = _resolve(model, Role.MODEL)
    if not projector and is_on_hub(model):
        projector = _fetch(HubReference(parse_reference(model).repo), Role.PROJECTOR)
    return ModelFiles(weights, projector)


def has_projector(model: str, mmproj: str | None = None) -> bool | None:
    """Whether `fetch_model` would give a projector. None for a Hub model that was never fetched.

    It reads one small file at most, and never the network.
    """
    if mmproj or not is_on_hub(model):
        return mmproj not in (None, NO_PROJECTOR)
    files = Receipt(HubReference(parse_reference(model).repo), Role.PROJECTOR).read()
    return None if files is None else bool(files)


def fetch_default_model() -> tuple[str, ModelFiles]:
    """The model to serve when none is named, with a short name for it. A passing failure never changes which."""
    failure_mark = store.root() / "default-unavailable"
    has_fallen_back = failure_mark.exists() and _is_stored(FALLBACK) and not _is_stored(DEFAULT)
    if has_fallen_back and _is_recent(failure_mark):
        log.warning("%s could not be downloaded earlier; --model %s tries again now.", DEFAULT_NAME, DEFAULT)
    else:
        try:
            return DEFAULT_NAME, fetch_model(DEFAULT)
        except TransientError as error:
            if not has_fallen_back:
                raise TransientError(f"{error}\nRun this again to go on, or name another model with --model.") from None
            log.warning("The default model is still not available. %s", error)
        except SetupError as error:
            log.warning("The default model is not available. %s", error)
            with suppress(OSError):
                failure_mark.touch()
    log.warning("Falling back to %s, which is smaller and cannot call tools.", FALLBACK)
    return FALLBACK_NAME, fetch_model(FALLBACK)


def _resolve(name: str, role: Role) -> Path:
    if not is_on_hub(name):
        return gguf_files.check(Path(name))
    if file := _fetch(parse_reference(name), role):
        return file
    raise SetupError(f"{name} has no {role}: no GGUF file has 'mmproj' in its name, and there is none to convert.")


def _fetch(reference: HubReference, role: Role) -> Path | None:
    receipt = Receipt(reference, role)
    if receipt.read() is None:
        run_job("download", repo=reference.repo, quant=reference.quant, role=role)
    files = receipt.read()
    if files is None:
        raise SetupError(f"The files of {reference} were removed while they were being fetched.")
    return gguf_files.check(files[0]) if files else None


def _is_stored(name: str) -> bool:
    return Receipt(HubReference.parse(name), Role.MODEL).read() is not None


def _is_recent(mark: Path) -> bool:
    return 0 <= time.time() - mark.stat().st_mtime < _RETRY_DEFAULT_SECONDS
