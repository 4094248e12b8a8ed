"""TIFF files, transparency and the range of pixel values."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

from fusefleet.checkpoints.format import Preprocessing, with_pixel_range
from fusefleet.configs.errors import InputError
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.raw import UnreadableError
from fusefleet.trainer.data.ranges import Values, for_values
from tests.configs.capped import run_capped
from tests.trainer.photos import loaded, noise, opened, pixels_of, save

IMAGENET = Preprocessing(input_shape=(3, 8, 8), scale=1 / 255, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def tiff(folder, pixels, form=None, **options):
    tifffile.imwrite(folder / "x.tif", pixels, **options)
    return decode(folder / "x.tif", form or Form()).pixels


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_every_tiff_gives_the_values_that_it_stores(tmp_path, dtype, channels):
    bytes_ = noise(0, (19, 17, channels * np.dtype(dtype).itemsize))
    pixels = bytes_.view(dtype) if dtype[0] != "f" else (noise(0, (19, 17, channels)) / 7 - 9).astype(dtype)
    kind = {"photometric": "rgb" if channels == 3 else "minisblack"}
    for order, compression, planar, tile in [("<", None, 0, None), (">", "zlib", 1, None), (">", "lzw", 0, (16, 16))]:
        stored = pixels[..., 0] if channels == 1 else np.moveaxis(pixels, 2, 0) if planar else pixels
        layout = {"planarconfig": ("contig", "separate")[planar]} if channels > 1 else {}
        found = tiff(tmp_path, stored, byteorder=order, compression=compression, tile=tile, **kind, **layout)
        np.testing.assert_array_equal(found, pixels.astype("f4" if dtype[0] == "f" else dtype), strict=True)


BANDS = noise(0, (40, 36, 4))
PLANES = np.moveaxis(BANDS, 2, 0)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (BANDS[..., 0], {"photometric": "miniswhite"}, 255 - BANDS[..., :1]),
        (BANDS[..., 0] * np.uint16(9), {"photometric": "miniswhite"}, 65535 - BANDS[..., :1] * np.uint16(9)),
        (BANDS, {"photometric": "rgb", "extrasamples": ["unspecified"]}, BANDS),
        (BANDS, {}, BANDS),  # whose fourth band tifffile calls alpha
        (BANDS[..., :2], {}, BANDS[..., :2]),  # which it writes as 40 pages
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}, BANDS),
        (PLANES, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}, BANDS),
        (
            BANDS[..., 0],
            {"colormap": np.arange(256, dtype="u2") * np.array([[257], [0], [0]], "u2")},
            BANDS[..., :1] * [1, 0, 0],
        ),
    ],
)
def test_bands_and_pages_of_channels_are_all_kept(tmp_path, stored, options, expected):
    np.testing.assert_array_equal(tiff(tmp_path, stored, **options), expected)


@pytest.mark.parametrize(
    ("options", "what"),
    [
        ({"imagej": True, "metadata": {"axes": "ZYX"}}, "4 slices"),
        ({"photometric": "minisblack", "metadata": None}, "4 pages"),
    ],
)
def test_a_stack_that_is_not_channels_is_refused_unless_the_spec_says_what_it_is(tmp_path, options, what):
    with pytest.raises(UnreadableError, match=f"a stack of {what}.*`data.pages: channels`"):
        tiff(tmp_path, PLANES, **options)
    np.testing.assert_array_equal(tiff(tmp_path, PLANES, Form(pages="channels"), **options), BANDS)
    np.testing.assert_array_equal(tiff(tmp_path, PLANES, Form(pages="first"), **options), BANDS[..., :1])


def test_many_bands_that_tifffile_wrote_as_rows_are_channels_if_the_spec_says_so(tmp_path):
    np.testing.assert_array_equal(tiff(tmp_path, cube := noise(0, (50, 48, 40)), Form(pages="channels")), cube)


def test_uncompressed_ycbcr_is_read_as_rgb(tmp_path):
    Image.fromarray(BANDS[..., :3]).convert("YCbCr").save(tmp_path / "x.tif")
    np.testing.assert_allclose(decode(tmp_path / "x.tif", Form()).pixels, BANDS[..., :3].astype(int), atol=3)


def test_a_preview_is_no_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        file.write(BANDS[..., :3])
        file.write(BANDS[::4, ::4, :3])
    np.testing.assert_array_equal(decode(tmp_path / "x.tif", Form()).pixels, BANDS[..., :3])


def test_a_tiff_reads_no_other_file(tmp_path):
    tifffile.imwrite(tmp_path / "secret.ome.tif", PLANES[0], ome=True)
    with tifffile.TiffFile(tmp_path / "secret.ome.tif") as secret:
        uuid = re.search('UUID="([^"]+)"', xml := secret.ome_metadata)[1]
    link = f'<TiffData IFD="0" PlaneCount="1"><UUID FileName="secret.ome.tif">{uuid}</UUID></TiffData>'
    description = re.sub("<TiffData[^>]*/>", link, xml.replace(uuid, "urn:uuid:0"))
    tifffile.imwrite(tmp_path / "x.tif", PLANES[1], description=description.encode(), metadata=None)
    with tifffile.TiffFile(tmp_path / "x.tif") as trusting:
        assert trusting.series[0].pages[0].parent.filename == "secret.ome.tif"
    np.testing.assert_array_equal(decode(tmp_path / "x.tif", Form()).pixels[..., 0], PLANES[1])


def test_a_small_tiff_that_claims_a_huge_size_is_refused_at_once(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", shape=(50_000, 50_000), dtype="u1", bigtiff=True)  # a sparse file
    code = """
        import sys, pathlib
        from fusefleet.trainer.data.files.decoding import Form, UnreadableError, decode
        try:
            decode(pathlib.Path(sys.argv[1]), Form())
        except UnreadableError as error:
            print(error)
    """
    assert "exceeds the limit" in run_capped(code, tmp_path / "x.tif")


@pytest.mark.parametrize("ending", [".png", ".tif", ".webp"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_is_laid_on_a_ground_on_which_it_shows(tmp_path, ending, ink, ground):
    strokes = noise(0, (8, 8), top=2)
    path = save(tmp_path / f"x{ending}", np.dstack([np.full((8, 8, 3), ink, np.uint8), strokes * 255]), lossless=True)
    np.testing.assert_array_equal(decode(path, Form()).pixels[..., 0], np.where(strokes, ink, ground))
    np.testing.assert_array_equal(decode(path, Form(transparency="channel")).pixels[..., 3], strokes * 255)


def two_classes(folder, change):
    for n in range(4):
        (folder / "ab"[n // 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / "ab"[n // 2] / f"{n}.tif", change(n, noise(n)), photometric="rgb")
    return folder


STORED_AS = {
    "12-in-16": lambda n, pixels: np.rint(pixels * (4095 / 255)).astype("u2"),
    "16": lambda n, pixels: pixels * np.uint16(257),
    "8-in-16": lambda n, pixels: pixels.astype("u2"),
    "int64": lambda n, pixels: pixels.astype("i8"),
    "float-1": lambda n, pixels: pixels / 255,
    "float-255": lambda n, pixels: pixels.astype("f4"),
    "8-and-12": lambda n, pixels: pixels if n else np.rint(pixels * (4095 / 255)).astype("u2"),
    "8-and-float": lambda n, pixels: pixels if n else pixels.astype("f4"),
}


@pytest.mark.parametrize("change", STORED_AS.values(), ids=STORED_AS)
def test_starting_weights_get_the_same_input_however_the_pixels_are_stored(tmp_path, change):
    expected = (np.stack([noise(n) for n in range(4)]) / 255 - IMAGENET.mean) / IMAGENET.std
    np.testing.assert_allclose(loaded(opened(two_classes(tmp_path, change), origin=IMAGENET))[0], expected, atol=2e-3)


def test_a_dim_scan_with_a_hot_pixel_is_normalised_by_its_own_values(tmp_path):
    pixels = noise(0, (4, 64, 64, 3), np.uint16, 900)
    pixels[0, 0, 0] = 65535
    np.savez(tmp_path / "d.npz", images=pixels, labels=[0, 0, 1, 1])
    assert loaded(opened(tmp_path / "d.npz", origin=IMAGENET, image_size=64))[0].std() == pytest.approx(1, abs=0.01)


def model_input(rule, pixels, given=None):
    rule, _ = for_values(rule, Values(pixels.dtype, pixels.min(), pixels.max(), pixels.mean(), 0), given)
    return (pixels * rule.scale - rule.mean) / rule.std


@pytest.mark.parametrize("trained_on", list(STORED_AS)[:6])
def test_a_model_gets_the_same_input_from_images_of_any_other_range(tmp_path, trained_on):
    data = opened(two_classes(tmp_path, STORED_AS[trained_on]))
    expected, rule = loaded(data)[0][1], data.preprocessing
    assert 1e-3 < np.mean(rule.std) <= 1 or trained_on == "8-in-16"  # so an export takes its images in 0..1
    for change in (
        lambda n, pixels: pixels,
        *(STORED_AS[name] for name in ("int64", "float-1", "float-255", trained_on)),
    ):
        np.testing.assert_allclose(model_input(rule, change(1, noise(1))), expected, atol=2e-3 * expected.std())


def test_measurements_are_not_mixed_with_pictures_unless_their_range_is_given(tmp_path):
    data = opened(two_classes(tmp_path, lambda n, pixels: pixels.astype("i2") * 8 - 1000))
    np.testing.assert_allclose(model_input(data.preprocessing, noise(1) * 8.0 - 1000), loaded(data)[0][1], atol=1e-5)
    with pytest.raises(InputError, match=re.escape("trained on int16 from -1000 to 1040, and these images are uint8")):
        model_input(data.preprocessing, noise(1))
    np.testing.assert_allclose(model_input(data.preprocessing, noise(1), (0, 255)), loaded(data)[0][1], atol=1e-5)
    with pytest.raises(InputError, match=r"data\.pixel_range=\[-"):
        model_input(with_pixel_range(IMAGENET), np.random.default_rng(0).normal(size=(8, 8, 3)))


def test_a_first_version_checkpoint_of_int64_images_gets_their_range():
    top, pixels = 2**63 - 1, noise(0).astype("i8")
    old = replace(IMAGENET, scale=1 / top, mean=(127 / top,) * 3, std=(74 / top,) * 3)
    new = with_pixel_range(old)
    assert (new.pixel_range, new.scale) == ((0, 255), pytest.approx(1 / 255))
    for given in (pixels, noise(0)):
        np.testing.assert_allclose(model_input(new, given), (pixels - 127) / 74)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda n, pixels: np.where(pixels > 9 * (n == 2), pixels, np.nan if n == 2 else 0),
            "2.tif: it holds NaN or Inf",
        ),
        (lambda n, pixels: np.where(pixels >= 9 * (n == 2), pixels, np.float32(-3.4e38)), "2.tif: it holds NaN or Inf"),
        (lambda n, pixels: pixels if n else np.dstack([pixels, pixels]), "0.tif: it has 6 channels, and 3 are needed"),
        (lambda n, pixels: pixels if n else pixels - 99.0, "0.tif differ in type from the others"),
    ],
)
def test_an_image_that_does_not_fit_the_others_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        opened(two_classes(tmp_path, change))


@pytest.mark.parametrize("kind", ["files", "arrays"])
def test_validation_images_on_another_scale_are_refused(tmp_path, kind):
    two_classes(tmp_path / "files" / "train", STORED_AS["float-1"])
    two_classes(tmp_path / "files" / "val", lambda n, pixels: pixels / 1)
    pixels = noise(0, (4, 8, 8, 3))
    np.savez(tmp_path / "arrays.npz", x=pixels / 255, y=[0, 1] * 2, x_val=pixels / 1, y_val=[0, 1] * 2)
    with pytest.raises(InputError, match=r"from 0 to 1, but the validation images float.* from 0 to 255"):
        opened(next(tmp_path.glob(f"{kind}*")))


def test_a_range_that_was_found_is_never_refused(tmp_path):
    pixels = np.full((4, 8, 8), -1e25, np.float32) * [[[1]], [[1]], [[1]], [[3.4e13]]]
    np.savez(tmp_path / "d.npz", images=pixels.astype(np.float32), labels=[0, 1] * 2)
    data = opened(**opened(tmp_path / "d.npz").spec.model_dump(exclude_none=True))
    assert data.spec.pixel_range[0] == -1e25 and "a mark for missing data" in data.notes[0]


def test_any_number_of_channels_survives_resizing_and_the_cache(tmp_path):
    two_classes(tmp_path, lambda n, pixels: np.full((20, 12, 7), 500 * np.arange(7) + n, np.uint16))
    for _ in ("decoded", "cached"):
        np.testing.assert_allclose(pixels_of(opened(tmp_path))[3, 4, 4], 500 * np.arange(7) + 3, atol=0.01)


def test_decoding_large_images_takes_no_more_memory_than_is_counted(tmp_path):
    first = save(tmp_path / "a" / "0.png", Image.new("RGB", (6000, 6000), 9), compress_level=1)
    shutil.copy(first, tmp_path / "a" / "1.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    code = """
        import sys
        from fusefleet.configs.spec import validate_spec
        from fusefleet.trainer.data.opening import open_dataset
        import fusefleet.trainer.data.files.opening

        def peak():
            return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])

        before = peak()
        data = open_dataset(validate_spec({"model": {"arch": "resnet20"}, "data": {"path": sys.argv[1]}}))
        print(peak() - before, data.private_bytes)
    """
    taken, counted = map(int, run_capped(code, tmp_path).split())
    assert 6000 * 6000 * 3 < taken <= counted <= 257 << 20
