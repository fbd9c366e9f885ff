import base64
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from benchmarks.support.pictures import file_of, noise, opened
from warmslot_plugins.images import pixels
from warmslot_plugins.images.errors import ImageError
from warmslot_plugins.images.pixels import MAX_SIDE, fitted

RED, WHITE = (200, 30, 30), (255, 255, 255)
KINDS = ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "HEIF"]


def normalise(data, max_pixels=10**6, max_source_pixels=10**7):
    return pixels.normalise(data, max_pixels, max_source_pixels)


def is_near(pixel, colour):
    return all(abs(ours - theirs) <= 12 for ours, theirs in zip(pixel, colour, strict=True))


def solid(mode, colour):
    return Image.new(mode, (48, 32), colour)


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_becomes_one_that_the_server_reads_and_always_the_same(kind):
    picture = normalise(data := file_of(solid("RGB", RED), kind))
    image = opened(picture)
    assert picture.startswith(f"data:image/{image.format.lower()};base64,")
    assert (image.format in ("PNG", "JPEG"), image.size, picture.size) == (True, (48, 32), (48, 32))
    assert is_near(image.convert("RGB").getpixel((9, 9)), RED)
    assert (again := normalise(data), again.digest) == (picture, picture.digest)


@pytest.mark.parametrize(
    "data",
    [
        file_of(noise(1)),
        file_of(noise(1).convert("RGBA")),
        file_of(noise(1).convert("P")),
        file_of(noise(1), "JPEG", orientation=1),
        file_of(noise(1).convert("L"), "JPEG", progressive=True),
    ],
    ids=["png", "opaque-alpha", "palette", "jpeg", "progressive-grey"],
)
def test_an_image_that_needs_nothing_passes_unchanged(data):
    assert base64.b64decode(normalise(data).partition(",")[2]) == data


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("max_pixels", [10**6, 48 * 32])
def test_every_orientation_is_turned_upright_once(kind, orientation, max_pixels):
    stored = Image.new("RGB", (96, 64), WHITE)
    stored.paste(RED, (0, 0, 48, 32))
    expected = ImageOps.exif_transpose(opened(base64.b64encode(file_of(stored, orientation=orientation)).decode()))
    exif = Image.Exif()
    exif[0x112] = orientation
    picture = normalise(file_of(stored, kind, exif=exif.tobytes()), max_pixels)
    image, scale = opened(picture), 1 if max_pixels > 96 * 64 else 2
    assert image.size == picture.size == (expected.width // scale, expected.height // scale)
    assert not image.getexif()
    for x in (6, image.width - 6):
        for y in (6, image.height - 6):
            assert is_near(image.getpixel((x, y)), expected.getpixel((x * scale, y * scale)))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(solid("RGBA", (255, 0, 0, 0))), WHITE),
        (file_of(solid("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (file_of(solid("RGBA", (255, 0, 0, 0)), "WEBP", exact=True), WHITE),
        (file_of(solid("LA", (0, 0))), WHITE),
        (file_of(solid("P", 0), "GIF", transparency=0), WHITE),
        (file_of(solid("RGB", RED), transparency=RED), WHITE),
        (file_of(solid("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (file_of(solid("CMYK", (255, 0, 0, 0)), "TIFF", icc_profile=b"damaged"), (0, 255, 255)),
        (file_of(solid("I;16", 16384)), (64, 64, 64)),
        (file_of(solid("I;16", 16384), transparency=16384), WHITE),
        (file_of(solid("I;16", 16384), transparency=16385), (64, 64, 64)),
        (file_of(solid("I;16B", 49152), "TIFF"), (191, 191, 191)),
        (file_of(solid("F", 0.5), "TIFF"), (128, 128, 128)),
        (file_of(solid("RGB", RED), "GIF", save_all=True, append_images=[solid("RGB", "blue")]), RED),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_colours_arrive_as_a_person_sees_them(data, colour):
    image = opened(normalise(data))
    assert (image.mode, image.has_transparency_data) == ("RGB", False)
    assert is_near(image.getpixel((9, 9)), colour)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF"])
@pytest.mark.parametrize("inks", [["white"], ["yellow"], ["black"], ["white", "black"], ["white", "black", "grey"]])
def test_every_ink_on_a_transparent_ground_stays_visible(kind, inks):
    image = solid("RGBA", (0, 0, 0, 0))
    for index, ink in enumerate(inks):
        image.paste(ink, (12 * index, 0, 12 * index + 8, 16))
    grey = opened(normalise(file_of(image, kind))).convert("L")
    assert all(abs(grey.getpixel((12 * index + 4, 8)) - grey.getpixel((44, 28))) > 55 for index in range(len(inks)))


@given(st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)), st.integers(64, 10**8))
def test_a_fitted_size_is_within_the_budget_and_keeps_its_shape(size, budget):
    width, height = smaller = fitted(size, budget)
    assert 1 <= width <= min(size[0], MAX_SIDE)
    assert 1 <= height <= min(size[1], MAX_SIDE)
    assert width * height <= budget
    assert abs(width * size[1] - height * size[0]) <= max(size) or min(smaller) == 1
    assert fitted(smaller, budget) == smaller


@pytest.mark.parametrize("side", [4000, 100_000])
def test_a_huge_image_is_refused_on_its_header_alone(side):
    small = file_of(noise(1))
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(ImageError, match="limit of 10000000 pixels"):
        normalise(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_short_is_refused(kind):
    data = file_of(noise(1), kind)
    with pytest.raises(ImageError, match="damaged"):
        normalise(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("data", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"])
def test_other_files_are_refused_with_the_types_that_are_known(data):
    with pytest.raises(ImageError, match=r"known type \(PNG, JPEG, WEBP"):
        normalise(data)


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setattr(pixels, "_FORMATS", ["PNG"])
    with pytest.raises(ImageError, match="`heic` extra"):
        normalise(file_of(noise(1), "HEIF"))


SAMPLES = [file_of(noise(1, (16, 16)), kind) for kind in KINDS]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(SAMPLES), st.integers(0, 300), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_gives_a_whole_picture_or_a_refusal(data, place, junk):
    try:
        picture = normalise(data[:place] + junk + data[place + len(junk) :], 10**4, 10**6)
    except ImageError:
        return
    (image := opened(picture)).load()
    assert image.size == picture.size
