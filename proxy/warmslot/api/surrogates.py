"""Mending JSON in which a client has cut a character in two, as when it shortens a tool result inside an emoji."""

import re

_LONE_ESCAPE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)",
)
_BROKEN_BYTES = re.compile(
    rb"\xed[\xa0-\xbf][\x80-\xbf]|(?:[\xe0-\xef][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{1,2}+)(?![\x80-\xbf])"
)
_REPLACEMENT = "\ufffd".encode()


def without_broken_characters(data: bytes) -> bytes:
    """With U+FFFD for each. Other bytes that are not UTF-8 stay, as they mean that the whole encoding is wrong."""
    # Respelled, an escaped backslash can't pass for the start of an escape.
    data = _LONE_ESCAPE.sub(_REPLACEMENT, data.replace(b"\\\\", b"\\u005c"))
    try:
        data.decode()
    except UnicodeDecodeError:
        return _BROKEN_BYTES.sub(_REPLACEMENT, data)
    return data
