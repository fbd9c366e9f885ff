"""People: those who ask through one key, which names them in its `user_header`."""

import unicodedata

from aiohttp import web

from warmslot.errors import RequestError

MAX_NAME_CHARS = 256
"""An email address has at most 254, and an OpenID subject 255."""
_BREAKING = ("Cc", "Zl", "Zp")


def person_named(http: web.Request, header: str) -> str:
    """Empty if the header is. A bad name is refused and not mended, as two people could be mended into one."""
    values = set(http.headers.getall(header, ()))
    if len(values) > 1:
        # A gateway that adds its own header to the client's would let the client choose who it is.
        raise _invalid(header, "was sent twice, with different values")
    name = _decoded(values.pop()).strip(" \t") if values else ""
    if len(name) > MAX_NAME_CHARS:
        raise _invalid(header, f"may have at most {MAX_NAME_CHARS} characters")
    if any(unicodedata.category(character) in _BREAKING for character in name):
        raise _invalid(header, "can't hold line breaks or other control characters")
    return name


def _decoded(value: str) -> str:
    """Python's and Node's own HTTP clients send Latin-1, which aiohttp hands over as surrogates."""
    sent = value.encode(errors="surrogateescape")
    try:
        return sent.decode()
    except UnicodeDecodeError:
        return sent.decode("latin-1")


def _invalid(header: str, problem: str) -> RequestError:
    return RequestError(f"The header `{header}` {problem}.", code="invalid_value", param=header)
