"""Who is asking, and what they may do."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiohttp import web

from warmslot.backends.remote.backend import SCOPE_HEADER
from warmslot.config.access import KeyEntry
from warmslot.errors import RequestError

SCOPE = web.RequestKey("scope", str)
"""Whose cache a request uses. Every route that needs a key finds it on the request."""


def _fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


@dataclass(frozen=True, slots=True)
class Caller:
    id: str
    scope: str
    admin: bool
    max_concurrent: int | None = None
    requests_per_minute: int | None = None

    def scope_for(self, headers: Mapping[str, str]) -> str:
        """A narrowed scope is longer than any key's, and is made from its key's, so it meets no other."""
        text = headers.get(SCOPE_HEADER)
        return _fingerprint(f"{self.scope}\0{text}")[:32] if text else self.scope


_ANYONE = Caller(id="", scope="", admin=True)


class Keys:
    def __init__(self, entries: Sequence[str | KeyEntry]) -> None:
        plain_is_admin = not any(isinstance(entry, KeyEntry) and entry.admin for entry in entries)
        # Looking up a digest tells nothing of a key by its timing.
        self.callers: dict[str, Caller] = {}
        for given in entries:
            entry = KeyEntry(key=given, admin=plain_is_admin) if isinstance(given, str) else given
            digest = _fingerprint(entry.key)
            scope = (_fingerprint(f"\0{entry.scope}") if entry.scope else digest)[:16]
            caller = Caller(digest, scope, entry.admin, entry.max_concurrent, entry.requests_per_minute)
            self.callers.setdefault(digest, caller)

    def identify(self, headers: Mapping[str, str]) -> Caller:
        if not self.callers:
            return _ANYONE
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")):
            if caller := self.callers.get(_fingerprint(key.strip())):
                return caller
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
        raise RequestError(message, status=401, code="invalid_api_key")
