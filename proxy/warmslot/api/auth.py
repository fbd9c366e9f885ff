"""Who is asking."""

import hashlib
import ipaddress
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warmslot.config.access import KeyEntry
from warmslot.config.schema import Config
from warmslot.errors import RequestError
from warmslot.plugin import Caller
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.remote.backend import SCOPE_HEADER

log = logging.getLogger(__name__)


class Keys:
    """Who is let in. `earlier` is what was in force before a reload, which grants nothing that it does not name."""

    def __init__(
        self, entries: Sequence[str | KeyEntry], *, has_plugin: bool = False, earlier: "Keys | None" = None
    ) -> None:
        self.has_plugin = has_plugin
        """Whether a plugin authenticates too."""
        self.is_open: bool = not (entries or has_plugin) and (earlier is None or earlier.is_open)
        """Whether anyone may come in, as an admin."""
        self._lone_admin: str | None = _lone_plain_key(entries)
        if earlier and earlier._lone_admin != self._lone_admin:
            self._lone_admin = None
        # Looking up a digest tells nothing of a key by its timing.
        self.callers: dict[str, Caller] = {}
        for given in entries:
            entry = KeyEntry(key=given, admin=given == self._lone_admin) if isinstance(given, str) else given
            digest = _digest(entry.key)
            scope = _named_scope(entry.scope) if entry.scope else digest[:16]
            limits = entry.model_dump(exclude={"key", "name", "scope"})
            self.callers.setdefault(digest, Caller(id=digest, name=entry.name or _label(digest), scope=scope, **limits))

    def find(self, headers: Mapping[str, str]) -> Caller | None:
        if self.is_open:
            return Caller(admin=True)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")):
            if caller := self.callers.get(_digest(key.strip())):
                return caller
        return None


async def identify(headers: Mapping[str, str], keys: Keys, hooks: HookRunner) -> Caller:
    if caller := await hooks.first("authenticate", Caller, headers=headers):
        identity = f"\0{caller.id or caller.name}"  # No key can be spelled like this.
        name = caller.name.encode(errors="replace").decode() or _label(_digest(identity))
        return replace(caller, id=identity, name=name, scope=_named_scope(caller.scope or identity))
    if caller := keys.find(headers):
        return caller
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
    raise RequestError(message, status=401, code="invalid_api_key")


def scope_of(caller: Caller, headers: Mapping[str, str]) -> str:
    """A narrowed scope is longer than any caller's, and is made from its caller's, so it meets no other."""
    text = headers.get(SCOPE_HEADER)
    return _digest(f"{caller.scope}\0{text}")[:32] if text else caller.scope


def _lone_plain_key(entries: Sequence[str | KeyEntry]) -> str | None:
    if entries and isinstance(entries[0], str) and all(entry == entries[0] for entry in entries):
        return entries[0]
    return None


def _label(digest: str) -> str:
    """For a caller with no name. Unlike its place in the list, this stays the same when others come and go."""
    return f"unnamed-{digest[:8]}"


def _named_scope(name: str) -> str:
    return _digest(f"\0{name}")[:16]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def warn_about_exposure(config: Config, keys: Keys) -> None:
    """Tell the operator who can reach what, at the start and at each reload."""
    if keys.is_open and not _is_loopback(config.listen.host):
        log.warning(
            "NO API KEY IS SET, and Warmslot listens on %s. Anyone who can reach it can use the models and the "
            "admin routes, and all of them share one cache. Set `api_keys`, or listen on 127.0.0.1.",
            config.listen,
        )
    if keys.is_open and "*" in config.cors_origins:
        log.warning("NO API KEY IS SET, and `cors_origins` has `*`: any web page that you open can use Warmslot.")
    if len(keys.callers) < len(config.api_keys):
        log.warning("`api_keys` has the same key twice. The first entry counts.")
    if keys.is_open or keys.has_plugin:
        return
    if not keys.callers:
        log.warning("`api_keys` has become empty, so nobody is let in. Add a key, or restart to serve with none.")
    elif not any(caller.admin for caller in keys.callers.values()):
        log.warning("No key has `admin: true`, so nobody can use the status page, `/admin/...` or `/metrics`.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
