"""Audio and video files, which the server decodes.

The server goes by a file's first bytes, whatever its part says. An image in a clip's place would escape the limits
on pixels, and all else goes to ffmpeg, which also reads playlists that name other files and URLs.
"""

import base64
import binascii
import contextlib
import re
from typing import Literal, Self, TypeAlias

from warmslot_plugins.images.errors import ImageError

Kind: TypeAlias = Literal["audio", "video"]

_TYPES: dict[Kind, dict[str, bytes]] = {
    "audio": {"WAV": rb"RIFF....WAVE", "MP3": rb"ID3|\xff[\xe0-\xff]", "FLAC": rb"fLaC"},
    "video": {
        "MP4": rb"\0...ftyp(?!avi[fs]|hei|hev|m[is]f1)",  # AVIF and HEIC images use the same container.
        "MOV": rb"\0...(moov|mdat|free|wide)",
        "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
        "AVI": rb"RIFF....AVI ",
        "MPEG": rb"\0\0\x01[\xb3\xba]|G.{187}G.{187}G",
        "Ogg": rb"OggS",
        "FLV": rb"FLV\x01",
    },
}
_SIGNATURES = {kind: re.compile(b"|".join(types.values()), re.DOTALL) for kind, types in _TYPES.items()}
_HEAD_CHARS = 512


class Audio(str):
    """In base64."""

    seconds = 0.0

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def measured(file: bytes) -> Audio:
    """By the server's own decoders, so that a header which overstates the length counts as it does there."""
    import miniaudio

    audio = Audio(encode(file))
    # The server tries each decoder, whatever the first bytes say. If none reads the file, it says so.
    for read in (miniaudio.wav_get_info, miniaudio.flac_get_info, miniaudio.mp3_get_info):
        with contextlib.suppress(miniaudio.MiniaudioError, ZeroDivisionError):
            audio.seconds = read(file).duration
            break
    return audio


def check(file: bytes, kind: Kind) -> None:
    if not _SIGNATURES[kind].match(file):
        raise ImageError(f"is not {kind} of a known type ({', '.join(_TYPES[kind])})", f"invalid_{kind}")


def encode(file: bytes) -> str:
    """As plain base64: the server stops reading at a line break, and takes what it has for the whole file."""
    return base64.b64encode(file).decode()


def kind_of(text: str) -> Kind | None:
    """Whether bare base64 holds audio or video, which `multimodal_data` may carry beside images."""
    digits = "".join(text[: 2 * _HEAD_CHARS].split())[:_HEAD_CHARS]
    try:
        head = binascii.a2b_base64(digits, strict_mode=True)
    except ValueError:
        return None
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(head)), None)
