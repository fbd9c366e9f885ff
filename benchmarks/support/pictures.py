"""Pictures, and the messages that show them."""

import base64
import io
import random

import pillow_heif
from PIL import ExifTags, Image


def noise(seed, size=(64, 64)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_of(image, kind="PNG", orientation=None, **options):
    if kind == "HEIF":
        pillow_heif.register_heif_opener()
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(image, kind="PNG", **options):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image, kind, **options)).decode()


def uri(image, kind="PNG", **options):
    """Always declared as a PNG, as clients do."""
    return f"data:image/png;base64,{b64(image, kind, **options)}"


def part(url):
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else uri(url)}}


def showing(*pieces, role="user"):
    """A message of texts, pictures and ready-made parts."""

    def as_part(piece):
        return {"type": "text", "text": piece} if isinstance(piece, str) else part(piece)

    return {"role": role, "content": [piece if isinstance(piece, dict) else as_part(piece) for piece in pieces]}


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2])))
