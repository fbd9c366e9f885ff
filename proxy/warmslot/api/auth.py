"""Who is asking."""

import hashlib
import ipaddress
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from aiohttp import web

from warmslot.api.people import person_named
from warmslot.config.access import KeyEntry
from warmslot.config.schema import Config
from warmslot.errors import RequestError
from warmslot.plugin import Caller
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.remote.backend import BACKGROUND_HEADER, SCOPE_HEADER

log = logging.getLogger(__name__)

_LINEAGE = re.compile(r"([0-9a-f]{16}|[0-9a-f]{32})((?:\.[0-9a-f]{32}){1,8})")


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
        self._entries: dict[str, KeyEntry] = {}
        for given in entries:
            entry = KeyEntry(key=given, admin=given == self._lone_admin) if isinstance(given, str) else given
            digest = _digest(entry.key)
            self._entries.setdefault(digest, entry)
            self.callers.setdefault(digest, _caller_of(entry, digest))

    def find(self, headers: Mapping[str, str]) -> Caller | None:
        if self.is_open:
            return Caller(admin=True)
        for key in keys_sent(headers):
            if caller := self.callers.get(_digest(key)):
                return caller
        return None

    def with_person(self, caller: Caller, http: web.Request) -> Caller:
        """For a key that has people."""
        entry = self._entries[caller.id]
        person = person_named(http, entry.user_header) if entry.user_header else ""
        if not person:
            return caller
        name = f"{caller.name}/{person}"
        scope = person_scope(caller.scope, name)
        return replace(caller, person=Caller(id=scope, name=name, scope=scope, **entry.per_user.model_dump()))


def _caller_of(entry: KeyEntry, digest: str) -> Caller:
    return Caller(
        id=digest,
        name=entry.name or _label(digest),
        scope=_named_scope(entry.scope) if entry.scope else digest[:16],
        has_people=bool(entry.user_header),
        **entry.model_dump(exclude={"key", "name", "scope", "user_header", "per_user"}),
    )


def keys_sent(headers: Mapping[str, str]) -> list[str]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""))
    return [key.strip() for key in keys if key.strip()]


async def identify(http: web.Request, keys: Keys, hooks: HookRunner) -> Caller:
    """Anyone may ask to give way. That is how a router passes a background key's requests on to a worker."""
    caller = await _authenticate(http, keys, hooks)
    return replace(caller, background=True) if http.headers.get(BACKGROUND_HEADER) == "1" else caller


async def _authenticate(http: web.Request, keys: Keys, hooks: HookRunner) -> Caller:
    if caller := await hooks.first("authenticate", Caller, headers=http.headers):
        identity = f"\0{caller.id or caller.name}"  # No key can be spelled like this.
        name = caller.name.encode(errors="replace").decode() or _label(_digest(identity))
        return replace(caller, id=identity, name=name, scope=_named_scope(caller.scope or identity), person=None)
    if caller := keys.find(http.headers):
        return keys.with_person(caller, http) if caller.has_people else caller
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
    raise RequestError(message, status=401, code="invalid_api_key")


def person_scope(key_scope: str, name: str) -> str:
    """For the name `KEY_NAME/PERSON`. It needs nothing stored, and so is the same wherever the keys are.

    It starts with the key's scope and a dot, so that all of a key's people can be found without their names.
    """
    digest = _digest(f"{key_scope}/{name}")
    return f"{key_scope}.{digest[:32]}"


def scope_of(caller: Caller, headers: Mapping[str, str]) -> str:
    """A narrowed scope is made from its asker's, so it meets no other. Within a person's, it starts with that too.

    A router sends a `lineage`. Its steps are kept, so that forgetting a key there reaches the key's people here.
    """
    scope = caller.asker.scope
    text = headers.get(SCOPE_HEADER)
    if not text:
        return scope
    steps = ""
    if lineage := _LINEAGE.fullmatch(text):
        text, steps = lineage.groups()
    narrowed = _digest(f"{scope}\0{text}")[:32] + steps
    return f"{scope}.{narrowed}" if caller.person else narrowed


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
        log.warning("No key has `admin: true`, so nobody can use the status page or `/admin/...`.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
