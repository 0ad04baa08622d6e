"""Files as people really save them give the pixels that a viewer shows."""

import struct
import zlib
from io import BytesIO
from weakref import WeakKeyDictionary

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from lucebox import pictures
from lucebox.errors import RequestError
from lucebox.pictures import Picture
from support.pictures import count_decodes
from support.vision import image, image_file

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
PNG_END_BYTES = 12


def saved(picture, file_format="PNG", **options):
    file = BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def pixels(file):
    picture = Picture.from_file(file)
    decoded = picture.decode()
    assert (decoded.mode, decoded.size) == ("RGB", picture.size)
    return np.asarray(decoded).tolist()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("file_format", FORMATS[:3])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright(file_format, orientation):
    file = saved(image(5, 3), file_format, exif=exif_with(orientation))
    assert pixels(file) == np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(file)))).tolist()


def test_exif_after_a_pngs_pixels_is_read_without_decoding_them(monkeypatch):
    plain = image_file(5, 3)
    chunk = png_chunk(b"eXIf", exif_with(6).removeprefix(b"Exif\0\0"))
    file = plain[:-PNG_END_BYTES] + chunk + plain[-PNG_END_BYTES:]
    decoded = count_decodes(monkeypatch)
    assert (Picture.from_file(file).size, Picture.from_file(plain).size) == ((3, 5), (5, 3))
    assert not decoded
    assert pixels(file) == np.rot90(image(5, 3), -1).tolist()


def test_odd_metadata_changes_nothing():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<edit/>" * 300_000, zip=True)
    for options in (
        {"exif": b"Exif\0\0nonsense"},
        {"exif": exif_with(6)[:16]},
        {"pnginfo": history},
    ):
        assert pixels(saved(image(), **options)) == pixels(image_file())


def test_alpha_goes_on_white_exactly_as_in_transformers():
    level, alpha = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    clear = Image.fromarray(np.dstack([level, level, 255 - level, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
    assert Picture.from_file(saved(clear)).decode().tobytes() == expected.tobytes()


def two_pixels(mode, first, second):
    picture = Image.new(mode, (2, 1), first)
    picture.putpixel((1, 0), second)
    if mode == "P":
        picture.putpalette([9, 8, 7, 1, 2, 3])
    return picture


WHITE = [255, 255, 255]


@pytest.mark.parametrize(
    ("picture", "options", "expected"),
    [
        (two_pixels("1", 0, 1), {}, [[0, 0, 0], WHITE]),
        (two_pixels("L", 7, 9), {"transparency": 9}, [[7, 7, 7], WHITE]),
        (two_pixels("LA", (7, 255), (0, 0)), {}, [[7, 7, 7], WHITE]),
        (two_pixels("I;16", 0x1234, 0x8000), {}, [[0x12] * 3, [0x80] * 3]),
        (two_pixels("I;16", 0x1234, 0x8000), {"transparency": 0x8000}, [[0x12] * 3, WHITE]),
        (two_pixels("RGB", (1, 2, 3), (4, 5, 6)), {"transparency": (4, 5, 6)}, [[1, 2, 3], WHITE]),
        (two_pixels("P", 0, 1), {}, [[9, 8, 7], [1, 2, 3]]),
        (two_pixels("P", 0, 1), {"transparency": b"\xff\0"}, [[9, 8, 7], WHITE]),
        (two_pixels("P", 0, 1), {"file_format": "GIF", "transparency": 1}, [[9, 8, 7], WHITE]),
        (
            two_pixels("RGBA", (1, 2, 3, 255), (0, 0, 0, 0)),
            {"file_format": "WEBP", "lossless": True},
            [[1, 2, 3], WHITE],
        ),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), {"file_format": "JPEG"}, [[255, 0, 0]]),
        (Image.new("L", (1, 1), 64), {"file_format": "JPEG", "progressive": True}, [[64] * 3]),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(picture, options, expected):
    assert pixels(saved(picture, **options)) == [expected]


@pytest.mark.parametrize("file_format", ["PNG", "GIF", "WEBP", "MPO"])
def test_only_the_first_frame_counts(file_format):
    black, white = (Image.new("RGB", (1, 1), colour) for colour in ("black", "white"))
    file = saved(black, file_format, save_all=True, append_images=[white], lossless=True)
    assert pixels(file) == [[[0, 0, 0]]]


@pytest.mark.parametrize("file_format", ["BMP", "TIFF", "EPS", "ICO", "PPM"])
def test_no_other_format_is_opened(file_format):
    with pytest.raises(RequestError, match="no PNG, JPEG, WebP or GIF"):
        Picture.from_file(saved(image(16, 16), file_format))


@pytest.mark.parametrize("file_format", FORMATS)
def test_damage_is_the_clients_error(file_format):
    file = image_file(24, 24, 1, file_format)
    for length in (0, 5, 20, len(file) // 2, len(file) - 40):
        with pytest.raises(RequestError, match="damaged"):
            Picture.from_file(file[:length]).check()
    rng = np.random.RandomState(0)
    for _ in range(50):
        changed = bytearray(file)
        changed[rng.randint(min(len(file), 200))] ^= 1 << rng.randint(8)
        try:
            picture = Picture.from_file(bytes(changed))
            assert picture.decode().size == picture.size
        except RequestError as error:
            assert error.status in (400, 413)


@pytest.mark.parametrize("side", [7300, 10_000, 60_000])
def test_the_size_is_checked_before_decoding(side, monkeypatch):
    file = image_file()
    header = png_chunk(b"IHDR", struct.pack(">II", side, side) + file[24:29])
    decoded = count_decodes(monkeypatch)
    with pytest.raises(RequestError, match="more than 52000000 pixels"):
        Picture.from_file(file[:8] + header + file[33:])
    assert not decoded


def test_the_file_and_its_scans_are_bounded(monkeypatch):
    with pytest.raises(RequestError, match="larger than 32 MiB"):
        Picture.from_file(bytes(pictures.MAX_FILE_BYTES + 1))
    monkeypatch.setattr(pictures, "MAX_JPEG_SCANS", 3)
    with pytest.raises(RequestError, match="more than 3 scans"):
        Picture.from_file(saved(image(), "JPEG", progressive=True))


def test_a_side_is_bounded():
    assert Picture.from_file(saved(Image.new("1", (65_535, 1)))).size == (65_535, 1)
    for size in ((65_536, 1), (1, 65_536)):
        with pytest.raises(RequestError, match="a side of the image has more than 65535"):
            Picture.from_file(saved(Image.new("1", size)))


@pytest.mark.parametrize(("bound", "room"), [("PIXELS", 2 * 7 * 11), ("PICTURES", 2)])
def test_a_file_is_decoded_once_whether_its_pixels_can_wait_or_not(monkeypatch, bound, room):
    monkeypatch.setattr(pictures, f"MAX_WAITING_{bound}", room)
    monkeypatch.setattr(pictures, "_waiting_pixels", WeakKeyDictionary())
    seeds = range(room, room + 3)
    decoded = count_decodes(monkeypatch)
    sent = [Picture.from_file(image_file(7, 11, seed)) for seed in seeds]
    for picture in sent * 2:
        picture.check()
    assert len(decoded) == 2
    assert [each.decode().tobytes() for each in sent] == [image(7, 11, s).tobytes() for s in seeds]
    for picture in sent:
        picture.check()
    assert len(decoded) == 3

    unused = Picture.from_file(image_file(7, 11, seeds.stop))
    unused.check()
    assert len(pictures._waiting_pixels) == 1
    del unused
    assert not pictures._waiting_pixels
