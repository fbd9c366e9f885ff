"""Warnings for the operator about who can reach what."""

import ipaddress
import logging

from warmslot.api.auth import Keys
from warmslot.config.schema import Config

log = logging.getLogger(__name__)


def warn_about_exposure(config: Config, keys: Keys) -> None:
    """For the start, and each reload."""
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
