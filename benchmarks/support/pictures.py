"""Pictures, and the messages that show them."""

import base64
import io
import random
from typing import Any

import pillow_heif
from PIL import ExifTags, Image

from warmslot.plugin import JSON, Message


def noise(seed: int | str, size: tuple[int, int] = (64, 64)) -> Image.Image:
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_of(image: Image.Image, kind: str = "PNG", orientation: int | None = None, **options: Any) -> bytes:
    if kind == "HEIF":
        pillow_heif.register_heif_opener()
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(image: Image.Image | bytes, kind: str = "PNG", **options: Any) -> str:
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image, kind, **options)).decode()


def uri(image: Image.Image | bytes, kind: str = "PNG", **options: Any) -> str:
    """Always declared as a PNG, as clients do."""
    return f"data:image/png;base64,{b64(image, kind, **options)}"


def part(url: str | Image.Image | bytes) -> JSON:
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else uri(url)}}


def showing(*pieces: str | Image.Image | bytes | JSON, role: str = "user") -> Message:
    """A message of texts, pictures and ready-made parts."""

    def as_part(piece: str | Image.Image | bytes) -> JSON:
        return {"type": "text", "text": piece} if isinstance(piece, str) else part(piece)

    return {"role": role, "content": [piece if isinstance(piece, dict) else as_part(piece) for piece in pieces]}


def opened(data: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2])))
