"""Parsing a body's JSON. A parser holds the GIL until it is done, so a large text goes to it in short pieces."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from warmslot.errors import RequestError
from warmslot.validation.text_size import MAX_HISTORY, too_much_text

MAX_WHOLE_BYTES = 4 * 1024**2
MAX_OUTLINE_BYTES = 4 * 1024**2

_STRING_PIECE = re.compile(
    rb"""(?: [^"\\]{1,1024}+ [\x80-\xbf]{0,3}+ | \\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w | \\u\w{4} | \\. ){0,256}+""",
    re.VERBOSE | re.DOTALL,
)
"""It ends between two characters, however they are spelled."""
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_LONE_ESCAPE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)",
)
_BROKEN_BYTES = re.compile(
    rb"\xed[\xa0-\xbf][\x80-\xbf]|(?:[\xe0-\xef][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{1,2}+)(?![\x80-\xbf])"
)
_REPLACEMENT = "\ufffd".encode()


class JsonText:
    def __init__(self, data: bytes | bytearray) -> None:
        self.was_mended = False
        """Whether a character that the client had cut in two was replaced."""
        self.has_quoted_integers = False
        """Whether `messages` had integers beyond 64 bits. They are now strings, as floats would lose their digits."""
        self._data = data
        self._at = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0

    def parse(self) -> Any:
        if self._data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise RequestError("The body is UTF-16. JSON must be sent as UTF-8.", code="invalid_json")
        is_large = len(self._data) > MAX_WHOLE_BYTES
        try:
            return self._in_pieces() if is_large else self._whole()
        except RecursionError:
            raise RequestError("The body is not valid JSON: it is nested too deeply", code="invalid_json") from None
        except orjson.JSONDecodeError as error:
            if "memory" in error.msg.lower():  # orjson reports a failed allocation as a fault of the text.
                raise MemoryError from None
            problem = f"{error.msg}, before byte {self._at}" if is_large else error
            raise RequestError(f"The body is not valid JSON: {problem}", code="invalid_json") from None

    def _whole(self) -> Any:
        text = self._data[self._at :]
        body = self._loads(text)
        if self.was_mended:
            text = without_broken_characters(bytes(text))
        return self._with_exact_messages(body, self._with_quoted_integers(text, str))

    def _with_quoted_integers(self, text: bytes | bytearray, quote: Callable[[str], str]) -> Any:
        """None if it has no integer that orjson reads as a float."""

        def read(digits: str) -> int | str:
            if len(digits) <= 20 and -(2**63) <= int(digits) < 2**64:
                return int(digits)
            quoted.append(digits)
            return quote(digits)

        quoted: list[str] = []
        if _LONG_NUMBER not in text.translate(_AS_ZEROS):
            return None
        value = json.loads(text, parse_int=read)
        return value if quoted else None

    def _with_exact_messages(self, body: Any, exact: Any) -> Any:
        """Some APIs give a call's arguments as an object. Elsewhere, as in a schema's bound, a float will do."""
        if isinstance(exact, dict) and exact.get("messages") != body.get("messages"):
            body["messages"] = exact["messages"]
            self.has_quoted_integers = True
        return body

    def _loads(self, text: bytes | bytearray) -> Any:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError as error:
            if "surrogate" not in error.msg:
                raise
        self.was_mended = True
        return orjson.loads(without_broken_characters(bytes(text)))

    def _in_pieces(self) -> Any:
        """Each string is parsed by itself. In the outline that is left, its number stands in for it."""

        def stand_in(string: str) -> str:
            strings.append(string)
            return str(len(strings) - 1)

        strings: list[str] = []
        outline = bytearray()
        while True:
            self._copy_to_quote(outline)
            if self._at == len(self._data):
                break
            outline += b'"%d"' % len(strings)
            strings.append(self._string())
        body = _filled(orjson.loads(outline), strings)
        if len(outline) > MAX_OUTLINE_BYTES:  # Only padding makes it so long, and it would be searched in one piece.
            return body
        return self._with_exact_messages(body, _filled(self._with_quoted_integers(outline, stand_in), strings))

    def _copy_to_quote(self, outline: bytearray) -> None:
        quote = self._data.find(b'"', self._at)
        end = len(self._data) if quote < 0 else quote
        for start in range(self._at, end, MAX_WHOLE_BYTES):
            outline += self._data[start : min(start + MAX_WHOLE_BYTES, end)]
        self._at = end

    def _string(self) -> str:
        """It grows in place, part by part, since one join of a whole long string would hold the GIL."""
        text = ""
        length = 0
        is_ascii = True
        self._at += 1
        while not self._is_at_quote():
            part = "".join(self._pieces_up_to(self._at + MAX_WHOLE_BYTES))
            length += len(part)
            is_ascii &= part.isascii()
            # Only a file in base64 has reason to be longer. Other text may take four bytes a character.
            if length <= MAX_HISTORY or is_ascii:
                text += part
        self._at += 1
        if len(text) < length:
            raise too_much_text("The prompt", length, MAX_HISTORY)
        return text

    def _pieces_up_to(self, end: int) -> Iterator[str]:
        while self._at < end and not self._is_at_quote():
            match = _STRING_PIECE.match(self._data, self._at)
            if not match or match.end() == self._at:
                raise orjson.JSONDecodeError("a string has no end", "", 0)
            self._at = match.end()
            yield self._loads(b'"%b"' % match[0])

    def _is_at_quote(self) -> bool:
        return self._data.startswith(b'"', self._at)


def _filled(outline: Any, strings: list[str]) -> Any:
    if type(outline) is dict:
        return {strings[int(name)]: _filled(member, strings) for name, member in outline.items()}
    if type(outline) is list:
        return [_filled(member, strings) for member in outline]
    return strings[int(outline)] if type(outline) is str else outline


def without_broken_characters(data: bytes) -> bytes:
    """With U+FFFD for each character that a client cut in two, as when it shortens a tool result inside an emoji.

    Other bytes that are not UTF-8 stay, as they mean that the whole encoding is wrong.
    """
    # Respelled, an escaped backslash can't pass for the start of an escape.
    data = _LONE_ESCAPE.sub(_REPLACEMENT, data.replace(b"\\\\", b"\\u005c"))
    try:
        data.decode()
    except UnicodeDecodeError:
        return _BROKEN_BYTES.sub(_REPLACEMENT, data)
    return data
