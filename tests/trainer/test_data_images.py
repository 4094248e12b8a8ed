"""Image files of every format, depth and orientation give their true pixels."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import UnreadableError
from tests.trainer.photos import PUBLIC, class_folders, loaded, needs_public_images, noise, opened, pixels_of, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # as `decoding` does outside pytest


def deep_png(path, pixels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, {2: 4, 3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b""))
    return path


def deep_tiff(path, pixels, order, deflated):
    content = pixels.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if deflated else content
    height, width, _ = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in (tags | {279: len(content)}).items())
    path.write_bytes(
        {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + content
    )
    return path


def test_every_format_is_read_whatever_its_name(tmp_path):
    pixels = np.broadcast_to(np.array([200, 100, 30], np.uint8), (8, 8, 3))
    names = {
        "a/1.JPG": "JPEG",
        "a/2.jpeg": "JPEG",
        "a/3.jpg": "PNG",
        "b/4.TIF": "TIFF",
        "b/5.bmp": "BMP",
        "b/6.webp": "WEBP",
    }
    for name, kind in names.items():
        save(tmp_path / name, pixels.copy(), format=kind, quality=100) if kind != "TIFF" else save(
            tmp_path / name, pixels.copy()
        )
    np.testing.assert_allclose(pixels_of(opened(tmp_path)), [pixels] * 6, atol=2.01)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_twelve_bits_of_sixteen_survive_the_cache_and_resizing(tmp_path, suffix):
    images = [noise(seed, (8, 8), np.uint16, 4096) for seed in range(2)]
    for name, pixels in zip("ab", images, strict=True):
        save(tmp_path / name / f"1{suffix}", pixels)
    for _ in ("decoded", "cached"):
        data = opened(tmp_path)
        np.testing.assert_array_equal(pixels_of(data).round()[..., 0], images)
    assert data.preprocessing.scale == 1 / 65535
    np.testing.assert_allclose(
        [*data.preprocessing.mean, *data.preprocessing.std],
        np.array([np.mean(images), np.std(images)]) / 65535,
        rtol=1e-5,
    )
    expected = Image.fromarray(images[0].astype(np.float32)).resize((5, 5), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels_of(opened(tmp_path, image_size=5))[0, ..., 0], expected, atol=0.51)


def test_sixteen_bit_colour_keeps_its_low_bytes(tmp_path):
    pixels = noise(0, (5, 7, 4), np.uint16, 65536)
    for stored, kept in [(2, 1), (3, 3), (4, 3)]:
        found = decode(deep_png(tmp_path / "x.png", pixels[..., :stored]), Form(transparency="drop")).pixels
        np.testing.assert_array_equal(found, pixels[..., :kept], strict=True)
    for order, deflated in [("<", False), (">", False), ("<", True), (">", True)]:
        found = decode(deep_tiff(tmp_path / "x.tif", pixels[..., :3], order, deflated), Form()).pixels
        np.testing.assert_array_equal(found, pixels[..., :3], strict=True)


def test_a_float_tiff_is_used_as_it_is(tmp_path):
    pixels = np.random.default_rng(0).normal(0, 900, (8, 8)).astype(np.float32)
    for name in "ab":
        save(tmp_path / name / "1.tiff", pixels)
    np.testing.assert_array_equal(loaded(opened(tmp_path))[0][0, ..., 0], pixels)


@pytest.mark.parametrize("channels", [None, 1])
def test_grey_palette_alpha_cmyk_and_deep_images_share_a_folder(tmp_path, channels):
    colour = Image.fromarray(noise(0, top=4) * np.uint8(80))
    grey = np.asarray(colour.convert("L"))
    save(tmp_path / "a" / "1.png", colour.quantize(64))
    save(tmp_path / "a" / "2.png", np.dstack([colour, np.full((8, 8), 255, np.uint8)]))
    save(tmp_path / "a" / "3.tif", colour.convert("CMYK"))
    save(tmp_path / "b" / "4.png", grey)
    save(tmp_path / "b" / "5.png", colour.convert("LA"))
    save(tmp_path / "b" / "6.png", grey * np.uint16(257))
    expected = [grey[..., None]] * 6 if channels else [colour] * 3 + [np.dstack([grey] * 3)] * 3
    np.testing.assert_allclose(
        pixels_of(opened(tmp_path, channels=channels)) / 257, expected, atol=1.01 * bool(channels) + 0.01
    )


def test_one_colour_image_makes_the_set_coloured(tmp_path):
    for number in range(40):
        save(tmp_path / "ab"[number % 2] / f"{number:02}.png", noise(number, (8, 8, 3) if number == 2 else (8, 8)))
    assert opened(tmp_path).input_shape[0] == 3


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save(tmp_path / f"x{suffix}", noise(0, (6, 9, 3)), exif=exif)
    with Image.open(path) as file:
        expected = np.asarray(ImageOps.exif_transpose(file))
    picture = decode(path, Form())
    np.testing.assert_array_equal(picture.pixels, expected)
    assert picture.own_size == ((9, 6) if orientation > 4 else (6, 9))


def test_a_jpeg_that_is_decoded_small_knows_its_own_size(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    path = save(tmp_path / "x.jpg", noise(0, (129, 130)), exif=exif)
    assert decode(path, Form(size=(4, 4), resize="whole")).own_size == (130, 129)


@needs_public_images
def test_real_photographs_come_out_upright():
    form = Form(size=(90, 60), resize="whole")
    first, *others = (decode(PUBLIC / "exif" / f"Portrait_{number}.jpg", form) for number in range(1, 9))
    for other in others:
        assert other.own_size == (1800, 1200)
        assert np.abs(other.pixels - first.pixels.astype(float)).mean() < 2


@needs_public_images
def test_every_kind_of_png_is_read():
    images = {path.stem: decode(path, Form()).pixels for path in (PUBLIC / "pngsuite").glob("*.png")}
    for name in filter(lambda name: name.startswith("basi"), images):
        np.testing.assert_array_equal(images[name], images[name.replace("basi", "basn")], strict=True)
    assert len(np.unique(images["basn0g16"])) > 256 and len(images) > 40
    assert all((pixels.dtype == np.uint16) == name.endswith("16") for name, pixels in images.items())


def test_the_starting_weights_rule_resizes_and_crops_as_timm_does(tmp_path):
    rule = {"resize": "crop", "crop_fraction": 0.875, "interpolation": "bicubic"}
    origin = Preprocessing(input_shape=(3, 28, 28), scale=1 / 255, mean=(0.4, 0.5, 0.6), std=(0.2,) * 3, **rule)
    wide, exact = noise(0, (60, 101, 3)), noise(1, (28, 28, 3))
    save(tmp_path / "a" / "1.png", wide)
    save(tmp_path / "b" / "1.png", exact)
    data = opened(tmp_path, origin=origin, image_size=None)
    assert data.preprocessing == replace(origin, pixel_type="uint8", pixel_range=(0, 255))
    expected = np.asarray(Image.fromarray(wide).resize((53, 32), Image.Resampling.BICUBIC))[2:30, 12:40]
    np.testing.assert_allclose(pixels_of(data), [expected, exact], atol=1.01)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp"])
def test_any_cut_of_a_file_is_unreadable_or_whole(tmp_path, suffix):
    path = save(tmp_path / f"x{suffix}", noise(0, (16, 16, 3)))
    content, whole = path.read_bytes(), decode(path, Form()).pixels
    for size in range(0, len(content), 23):
        path.write_bytes(content[:size])
        try:
            np.testing.assert_array_equal(decode(path, Form()).pixels, whole)
        except UnreadableError as error:
            assert str(error)


def test_unreadable_files_are_named_and_left_out_up_to_one_in_a_hundred(tmp_path):
    class_folders(tmp_path, {"a": 100, "b": 100}, suffix=".jpg")
    cut = tmp_path / "a" / "007.jpg"
    cut.write_bytes(cut.read_bytes()[:-30])
    (tmp_path / "b" / "001.jpg").write_bytes(b"")
    for _ in ("decoded", "cached"):
        data = opened(tmp_path)
        assert len(data.train) == len(loaded(data)[0]) == 198
        assert data.notes[0].startswith(f"{cut} is left out: image file is truncated")
        assert data.notes[1:] == (f"{tmp_path}/b/001.jpg is left out: it is empty",)
    (tmp_path / "b" / "002.jpg").write_text("<html>")
    with pytest.raises(
        InputError, match=r"(?s)3 of 200 images cannot be used.*007\.jpg.*001\.jpg.*002\.jpg: it is not a"
    ):
        opened(tmp_path)


def test_a_small_file_that_claims_a_huge_size_is_unreadable(tmp_path):
    content = bytearray(save(tmp_path / "x.bmp", noise(0)).read_bytes())
    content[18:26] = struct.pack("<II", 60_000, 60_000)
    (tmp_path / "x.bmp").write_bytes(content)
    with pytest.raises(UnreadableError, match="exceeds limit"):
        decode(tmp_path / "x.bmp", Form())
