"""Who is asking."""

import hashlib
from collections.abc import Sequence

from aiohttp import web

from warmslot.errors import RequestError


def _fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class Access:
    def __init__(self, keys: Sequence[str]) -> None:
        # Looking up a digest tells nothing of a key by its timing.
        self._scopes = {digest: digest[:16] for digest in map(_fingerprint, keys)}

    def scope_of(self, http: web.Request) -> str:
        if not self._scopes:
            return ""
        scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
        for key in (bearer.strip() if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", "")):
            if scope := self._scopes.get(_fingerprint(key)):
                return scope
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise RequestError(message, status=401, code="invalid_api_key")
