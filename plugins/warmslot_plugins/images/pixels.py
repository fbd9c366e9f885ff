"""From an image file to one that llama-server reads as a person would see it. This module loads Pillow."""

import base64
import contextlib
import hashlib
import io
import math
import re
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageChops, ImageCms, UnidentifiedImageError

from warmslot.plugin import Picture
from warmslot_plugins.images.errors import ImageError, TooLargeError

MAX_SIDE = 8192
"""Projectors pad a thin strip to whole patches, so it would cost far more tokens than its pixels suggest."""
JPEG_QUALITY = 92
HEAVY_SHRINKING = 2
"""A side that is made this many times shorter may take small print with it."""
GROUNDS = (255, 0, 128, 192, 64)
"""The greys that a transparent image may be laid on, the most usual first."""
LEAST_CONTRAST = 60

# Only these decoders ever see a client's bytes. Pillow has dozens more, and one runs Ghostscript.
_FORMATS = ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM"]
_PHOTOGRAPHS = ("JPEG", "MPO", "HEIF")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

with contextlib.suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    _FORMATS.append("HEIF")


class Normalised(Picture):
    losses: tuple[str, ...] = ()
    """What the file showed and this does not, as names for `warmslot.repaired`."""

    is_scaled = False


def normalise(data: bytes, max_pixels: int, max_source_pixels: int) -> Normalised:
    """The same bytes and limits always give the same image."""
    too_large = f"has more than the limit of {max_source_pixels} pixels"
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > max_source_pixels:
                raise TooLargeError(f"{too_large}: it is {image.width}x{image.height}")
            losses = tuple(_losses(image, max_pixels))
            is_scaled = fitted(image.size, max_pixels) != image.size
            picture = _normalised(image, data, max_pixels)
            picture.is_scaled = is_scaled
            picture.losses = losses
            return picture
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise TooLargeError(too_large) from None
    except UnidentifiedImageError:
        if _HEIC.match(data) and "HEIF" not in _FORMATS:
            raise ImageError("is a HEIC image, which needs Warmslot's `heic` extra") from None
        raise ImageError(f"is damaged, or not an image of a known type ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Decoders raise nearly anything.
        raise ImageError(f"is a damaged image ({str(error).strip()[:100] or type(error).__name__})") from None


def fitted(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """The largest size of the same shape within the budget. Nothing is enlarged."""
    width, height = size
    if width * height <= max_pixels and max(size) <= MAX_SIDE:
        return size
    scale = min(math.sqrt(max_pixels / (width * height)), MAX_SIDE / max(size))
    width, height = (min(max(int(side * scale), 1), max_pixels) for side in size)
    return width, height


def _losses(image: Image.Image, max_pixels: int) -> Iterator[str]:
    # A photograph's further images are previews and depth maps.
    if image.format not in _PHOTOGRAPHS and getattr(image, "is_animated", False):
        yield "frames_dropped"
    if max(image.size) >= HEAVY_SHRINKING * max(fitted(image.size, max_pixels)):
        yield "image_shrunk"


def _normalised(image: Image.Image, data: bytes, max_pixels: int) -> Normalised:
    kind = image.format
    size = fitted(image.size, max_pixels)
    fits = size == image.size
    if not fits and kind in ("JPEG", "MPO"):
        image.draft(None, size)  # JPEG can be decoded at a fraction of its size, and of the memory.
    image.load()  # Even one that needs nothing: the server would take a file cut short for a darker image.
    turn = _turn(image)
    is_readable = kind == "PNG" or (kind in ("JPEG", "MPO") and _is_plain_jpeg(data))
    is_plain = image.mode in ("1", "L", "P", "RGB", "LA", "RGBA") and _is_opaque(image)
    if fits and turn is None and is_readable and is_plain:
        return _picture(data, "png" if kind == "PNG" else "jpeg", size)

    image = _in_rgb(image)
    if not fits:
        image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    if turn is not None:
        image = image.transpose(turn)
    image.info = {}
    file = io.BytesIO()
    if kind in _PHOTOGRAPHS:
        image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    else:
        image.save(file, "PNG", compress_level=3)
    return _picture(file.getvalue(), "jpeg" if kind in _PHOTOGRAPHS else "png", image.size)


def _picture(data: bytes, subtype: str, size: tuple[int, int]) -> Normalised:
    uri = f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"
    return Normalised(uri, hashlib.sha256(data).hexdigest()[:32], size)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Damaged metadata is no reason to refuse the pixels."""
    with contextlib.suppress(Exception):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _is_plain_jpeg(data: bytes) -> bool:
    """The server can't read arithmetic or lossless coding."""
    place = 2
    while place + 4 <= len(data) and data[place] == 0xFF and data[place + 1] != _START_OF_SCAN:
        if data[place + 1] in _PLAIN_FRAMES:
            return True
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return False


def _is_opaque(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return True
    return image.mode in ("LA", "RGBA") and image.getchannel("A").getextrema()[0] == 255


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if _is_opaque(image):
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    paper = Image.new("RGB", image.size, (_ground(image),) * 3)
    paper.paste(image, mask=image)
    return paper


def _ground(image: Image.Image) -> int:
    """The first grey that hides next to nothing of what is drawn, or else the one that hides least."""
    counts = image.convert("L").histogram(mask=image.getchannel("A"))
    negligible = sum(counts) // 1000

    def hidden(ground: int) -> int:
        return max(sum(counts[max(ground - LEAST_CONTRAST, 0) : ground + LEAST_CONTRAST]), negligible)

    return min(GROUNDS, key=hidden)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit image white."""
    values = image.convert("F")
    brightest = values.getextrema()[1]
    assert not isinstance(brightest, tuple)
    white = max(brightest, 1 if image.mode == "F" else 65535)
    grey = values.point(lambda value: value * (255 / white) + 0.5).convert("L")
    clear = grey.info.pop("transparency", None)
    if isinstance(clear, int):
        above = values.point(lambda value: value - clear).convert("L")
        below = values.point(lambda value: clear - value).convert("L")
        grey.putalpha(ImageChops.add(above, below).point(lambda gap: 255 if gap else 0))
    return grey
