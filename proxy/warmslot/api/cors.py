"""Keeping web pages from driving Warmslot, unless they are listed."""

import fnmatch
import functools
import ipaddress
from collections.abc import Mapping, Sequence

from warmslot.config.schema import Config
from warmslot.errors import RequestError

# Nobody can register a name under these, so no outside page can point one at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
PREFLIGHT_SECONDS = 600


class CorsRules:
    """A page has no key, so where keys are set only `allowed_hosts` is enforced."""

    def __init__(self, config: Config) -> None:
        self._keyless = not config.api_keys
        self._checks_hosts = self._keyless or bool(config.allowed_hosts)
        self._hosts = [host_name(host) for host in (*config.allowed_hosts, config.listen.host)]
        self._origins = [origin.lower().rstrip("/") for origin in config.cors_origins]

    def check_host(self, headers: Mapping[str, str]) -> None:
        """A page that points its own DNS name at this machine still sends that name."""
        if not self._checks_hosts:
            return
        name = host_name(headers.get("Host", ""))
        if not (_is_private(name) or _matches(name, self._hosts)):
            message = f"The host name {name[:100]!r} is not allowed. Add it to `allowed_hosts`."
            raise RequestError(message, status=403, code="host_not_allowed")

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """CORS only hides the answer: a form post, or an image's GET, would still be carried out."""
        if self._keyless and _is_from_another_site(headers) and not self.cors_headers(headers):
            raise origin_refusal(headers)

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        origin = headers.get("Origin", "")
        if not (origin and origin.isascii() and _matches(origin.lower(), self._origins)):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": "X-Request-Id, Request-Id, Retry-After",
            "Vary": "Origin",
        }

    def preflight_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        if not self.cors_headers(headers):
            raise origin_refusal(headers)
        asked = headers.get("Access-Control-Request-Headers", "")
        return {
            "Access-Control-Allow-Methods": "GET, POST, DELETE, OPTIONS",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }


def origin_refusal(headers: Mapping[str, str]) -> RequestError:
    origin = headers.get("Origin", "another site")[:100]
    message = f"Pages from {origin!r} may not call Warmslot. Add the origin to `cors_origins`."
    return RequestError(message, status=403, code="origin_not_allowed")


def host_name(host: str) -> str:
    """A Host header without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


@functools.lru_cache(maxsize=64)
def _is_private(name: str) -> bool:
    if "." not in name or name.endswith(_PRIVATE_SUFFIXES):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _matches(text: str, patterns: Sequence[str]) -> bool:
    """Brackets belong to an IPv6 address, where `fnmatch` would read a set of characters."""
    wild = (pattern.replace("[", "[[]") for pattern in patterns if "*" in pattern)
    return text in patterns or any(fnmatch.fnmatchcase(text, pattern) for pattern in wild)


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    origin = headers.get("Origin")
    site = headers.get("Sec-Fetch-Site")
    if origin is None:
        # A link that the user follows is let through, and a frame or an image is not.
        return site in ("cross-site", "same-site") and headers.get("Sec-Fetch-Dest") != "document"
    return site != "same-origin" and origin.partition("://")[2].lower() != headers.get("Host", "").lower()
