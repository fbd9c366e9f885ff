"""Which scopes have had which name. A key is often revoked before its holder asks to be forgotten."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path

from cachetools import LRUCache

from warmslot.plugin import Caller

log = logging.getLogger(__name__)

FOLDER = "callers/v1"
MAX_IN_MEMORY = 100_000


class Names:
    """On disk, each pair is an empty file, `DIGEST/SCOPE`. People need none: their scopes follow from their keys'."""

    def __init__(self, state: Path | None) -> None:
        self._folder = state / FOLDER if state else None
        self._noted: LRUCache[tuple[str, str], None] = LRUCache(MAX_IN_MEMORY)

    def note(self, caller: Caller) -> None:
        if not caller.scope or (caller.name, caller.scope) in self._noted:
            return
        self._noted[caller.name, caller.scope] = None
        if self._folder:
            try:
                file = self._folder / _digest(caller.name) / caller.scope
                for folder in reversed(file.parents[:3]):
                    folder.mkdir(mode=0o700, exist_ok=True)
                file.touch(0o600)
            except OSError as error:
                log.warning("`forget` will not find `%s` once its key is gone: %s", caller.name, error)

    def scopes_of(self, name: str) -> set[str]:
        scopes = {scope for known, scope in self._noted if known == name}
        if self._folder:
            scopes.update(path.name for path in (self._folder / _digest(name)).glob("*"))
        return scopes

    def met(self, scopes: Collection[str] | None = None) -> set[str]:
        """The names since the start, or those of them that have one of the `scopes`."""
        return {name for name, scope in self._noted if scopes is None or scope in scopes}

    def __contains__(self, name: str) -> bool:
        return bool(self.scopes_of(name))


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
