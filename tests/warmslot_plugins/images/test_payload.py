import base64
import textwrap
import urllib.parse
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot_plugins.images import payload
from warmslot_plugins.images.errors import ImageError

SPELLINGS = [
    lambda text: text,
    lambda text: text.rstrip("="),
    lambda text: text.replace("+", "-").replace("/", "_"),
    lambda text: "\r\n".join(textwrap.wrap(text, 7)) + "\n",
    lambda text: urllib.parse.quote(text, safe=""),
]


@given(
    st.binary(max_size=200),
    st.sampled_from(SPELLINGS),
    st.sampled_from(["", "data:image/png;base64,", "DATA:;charset=utf-8;BASE64,"]),
    st.integers(1, 50),
)
def test_every_spelling_decodes_wherever_the_pieces_are_cut(data, spell, header, piece):
    text = spell(base64.b64encode(data).decode())
    with mock.patch.object(payload, "PIECE_CHARS", piece):
        assert payload.decode(header + text, len(data)) == data
        assert payload.fingerprint(header + text) == payload.fingerprint(text) != payload.fingerprint(f"{text}AAAA")


@pytest.mark.parametrize("text", ["AAAA!AAA", "AAAAA", "AAé", "/home/me/a.png", "data:image/svg+xml,<svg/>"])
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(ImageError, match="base64"):
        payload.decode(text, 100)


def test_decoding_stops_at_the_limit():
    with pytest.raises(ImageError, match="limit of 1000 bytes"):
        payload.decode("A" * 2 * payload.PIECE_CHARS + "!", 1000)
