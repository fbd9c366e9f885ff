"""Reading base64 and data URIs. The work is done in pieces, because each holds the interpreter's lock."""

import binascii
import hashlib
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from warmslot_plugins.images.errors import ImageError, TooLargeError

PIECE_CHARS = 256 * 1024
_HEADER = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_STANDARD = bytes.maketrans(b"-_", b"+/")
_IGNORED = b" \t\r\n\f\v="


def fingerprint(text: str) -> bytes:
    """Equal for equal data, whatever type a data URI declares."""
    digest = hashlib.sha256()
    for piece in _pieces(text):
        digest.update(piece)
    return digest.digest()


def decode(text: str, max_bytes: int) -> bytes:
    """Takes wrapped lines, the URL-safe alphabet, percent signs and missing padding."""
    data = bytearray()
    rest = b""
    for piece in _pieces(text):
        piece = rest + piece
        split_escape = piece.rfind(b"%", -2)
        cut = split_escape if split_escape >= 0 else len(piece)
        digits = unquote_to_bytes(piece[:cut]).translate(_STANDARD, _IGNORED)
        whole = len(digits) - len(digits) % 4
        data += _strictly(digits[:whole])
        rest = digits[whole:] + piece[cut:]
        if len(data) > max_bytes:
            break
    else:
        data += _strictly(rest + b"=" * (-len(rest) % 4))
    if len(data) > max_bytes:
        raise too_many_bytes(max_bytes)
    return bytes(data)


def too_many_bytes(max_bytes: int) -> TooLargeError:
    return TooLargeError(f"is larger than the limit of {max_bytes} bytes")


def _pieces(text: str) -> Iterator[bytes]:
    header = _HEADER.match(text)
    if header and not header[1].lower().rstrip().endswith("base64"):
        raise ImageError("is a data URI that is not in base64")
    for start in range(header.end() if header else 0, len(text), PIECE_CHARS):
        yield text[start : start + PIECE_CHARS].encode(errors="replace")


def _strictly(digits: bytes) -> bytes:
    try:
        return binascii.a2b_base64(digits, strict_mode=True)
    except binascii.Error:
        raise ImageError("is not valid base64") from None
