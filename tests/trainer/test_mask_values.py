"""Masks as people store them give the same classes, and a prediction has the values that they had."""

import re

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from fusefleet.configs.errors import InputError
from fusefleet.configs.found import without_found
from fusefleet.configs.spec import dump_spec, parse_spec, validate_spec
from fusefleet.trainer.data.census import census
from fusefleet.trainer.data.files.drawing import write_mask
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.starting import find_data
from tests.trainer.photos import loaded, noise, opened, save

SIDE = 48
RED, BLUE, BLACK, WHITE = (220, 20, 20), (20, 20, 220), (0, 0, 0), (255, 255, 255)


def shapes(classes):
    """Six masks with an ellipse of each class but the background, from left to right."""
    y, x = np.ogrid[:SIDE, :SIDE]
    masks = np.zeros((6, SIDE, SIDE), np.uint8)
    for n, mask in enumerate(masks):
        for label in range(1, classes):
            mask[((y - 15 - 3 * n) / 13) ** 2 + ((x - 23 * label + 10) / 10) ** 2 < 1] = label
    return masks


def levels(*values, dtype=np.uint8):
    return lambda n, mask: np.array(values, dtype)[mask]


def palette(*colours, order=lambda n: range(256)):
    def paint(n, mask):
        places = np.array(list(order(n)), np.uint8)
        image, table = Image.fromarray(places[mask]), np.zeros((256, 3), np.uint8)
        table[places[: len(colours)]] = colours
        image.putpalette(table.tobytes())
        return image

    return paint


def smoothed(paint, radius=1.0):
    return lambda n, mask: Image.fromarray(paint(n, mask)).filter(ImageFilter.GaussianBlur(radius))


def opened_masks(folder, masks, paint, ending=".png", **data):
    for n, mask in enumerate(masks):
        save(folder / "images" / f"{n}.png", noise(n, (SIDE, SIDE)))
        save(folder / "masks" / f"{n}{ending}", paint(n, mask))
    return opened(folder, task="segmentation", image_size=SIDE, **data)


EXACT = {
    "0-1": (2, levels(0, 1)),
    "0-255": (2, levels(0, 255)),
    "0-128": (2, levels(0, 128)),
    "0-128-255": (3, levels(0, 128, 255)),
    "0-38-75": (3, levels(0, 38, 75)),
    "0-10-20": (3, levels(0, 10, 20)),
    "29-76-150": (3, levels(29, 76, 150)),
    "16-bit-white": (2, levels(0, 65535, dtype=np.uint16)),
    "16-bit-levels": (3, levels(0, 32768, 65535, dtype=np.uint16)),
    "one-bit": (2, levels(0, 1, dtype=bool)),
    "grey-as-rgb": (2, levels(BLACK, WHITE)),
    "colours": (3, levels(BLACK, BLUE, RED)),
    "colours-on-white": (3, levels(WHITE, BLUE, RED)),
    "alpha": (2, levels((0, 0, 0, 0), (0, 0, 0, 255))),
    "numbers-in-alpha": (3, levels((9, 9, 9, 0), (9, 9, 9, 1), (9, 9, 9, 2))),
    "colours-on-clear": (3, levels((0, 0, 0, 0), (*BLUE, 255), (*RED, 255))),
    "palette": (3, palette(BLACK, RED, BLUE)),
    "grey-palette": (3, palette(BLACK, (128,) * 3, WHITE)),
}


@pytest.mark.parametrize(("classes", "paint"), EXACT.values(), ids=EXACT)
def test_each_value_is_a_class_and_a_prediction_has_that_value(tmp_path, classes, paint):
    data = opened_masks(tmp_path, masks := shapes(classes), paint)
    assert (len(data.classes), census(data)["ignored"], data.notes) == (classes, 0, ())
    np.testing.assert_array_equal(loaded(data)[1], masks)
    write_mask(tmp_path / "predicted.png", masks[0], data.legend)
    with Image.open(tmp_path / "predicted.png") as ours, Image.open(tmp_path / "masks" / "0.png") as theirs:
        if theirs.mode == "RGBA":  # what is clear has no colour
            ours, theirs = ours.convert("RGBA"), np.asarray(theirs)
            np.testing.assert_array_equal(
                np.asarray(ours)[..., 3] > 0, (theirs[..., 3] > 0) | (data.legend.format.channel != "alpha")
            )
        elif theirs.mode in ("RGB", "P", "1"):
            np.testing.assert_array_equal(ours.convert("RGB"), theirs.convert("RGB"))
        if not isinstance(theirs, np.ndarray) and theirs.mode != "RGB":
            np.testing.assert_array_equal(ours, theirs)


UNLIKE = {
    "1-and-255": (2, lambda n, mask: mask * np.uint8(255 if n else 1), ".png"),
    "255-and-65535": (2, lambda n, mask: mask * (np.uint8(255) if n else np.uint16(65535)), ".png"),
    "one-bit-and-255": (2, lambda n, mask: mask * np.uint8(255) if n else mask > 0, ".png"),
    "palettes-in-other-orders": (
        3,
        palette(BLACK, BLUE, RED, order=lambda n: (0, 2, 1) if n % 2 else (0, 1, 2)),
        ".png",
    ),
    "palettes-for-show": (3, lambda n, mask: palette(*noise(n, (3, 3)))(n, mask), ".png"),
    "palette-and-rgb": (3, lambda n, mask: (palette if n else levels)(BLACK, BLUE, RED)(n, mask), ".png"),
    "127-and-128": (3, lambda n, mask: levels(0, 127 + n % 2, 255)(n, mask), ".png"),
    "half-clear-class": (3, levels((0, 0, 0, 0), (*BLUE, 100), (*RED, 255)), ".png"),
    "gif": (2, levels(0, 255), ".gif"),
    "bmp": (3, levels(0, 128, 255), ".bmp"),
    "tiff": (3, palette(BLACK, RED, BLUE), ".tif"),
    "float-tiff": (3, levels(0, 1.0000001, 2, dtype=np.float32), ".tif"),
    "black-on-clear": (2, lambda n, mask: levels((255, 255, 255, 0), (0, 0, 0, 255))(n, 1 - mask), ".png"),
}


@pytest.mark.parametrize(("classes", "paint", "ending"), UNLIKE.values(), ids=UNLIKE)
def test_masks_that_are_stored_unlike_each_other_agree(tmp_path, classes, paint, ending):
    data = opened_masks(tmp_path, masks := shapes(classes), paint, ending)
    assert len(data.classes) == classes
    np.testing.assert_array_equal(loaded(data)[1], masks)


def halved(n, mask):
    return Image.fromarray(np.kron(mask * np.uint8(255), np.ones((3, 3), np.uint8))[1:, 1:]).resize((SIDE, SIDE))


BLURRED = {
    "jpeg": (levels(0, 255), ".jpg"),
    "jpeg-in-colour": (levels(BLACK, RED), ".jpg"),
    "jpeg-grey-as-rgb": (levels(BLACK, WHITE), ".jpg"),
    "webp": (levels(0, 255), ".webp"),
    "smoothed": (smoothed(levels(0, 255)), ".png"),
    "smoothed-widely": (smoothed(levels(0, 255), 2), ".png"),
    "smoothed-in-colour": (smoothed(levels(BLACK, RED)), ".png"),
    "smoothed-alpha": (smoothed(levels((0, 0, 0, 0), (0, 0, 0, 255))), ".png"),
    "resized": (halved, ".png"),
}


@pytest.mark.parametrize("stated", [{}, {"classes": 2}], ids=["found", "stated"])
@pytest.mark.parametrize(("paint", "ending"), BLURRED.values(), ids=BLURRED)
def test_two_levels_are_found_under_blur(tmp_path, paint, ending, stated):
    data = opened_masks(tmp_path, masks := shapes(2), paint, ending, **stated)
    assert len(data.classes) == 2 and "blurred" in data.notes[0]
    assert (loaded(data)[1] == masks).mean() > 0.99
    (tmp_path / "masks").rename(tmp_path / "gt")  # a name that the pixels must bear out
    assert find_data(tmp_path)[1] == "segmentation"


@pytest.mark.parametrize(
    ("paint", "ending", "data", "message"),
    [
        (levels(0, 1, 2), ".jpg", {}, "JPEG does not keep class numbers"),
        (levels(0, 128, 255), ".jpg", {}, "`data.mask_values: {0: background, 128: class_1, 255: class_2}`"),
        (smoothed(levels(0, 128, 255), 0.6), ".png", {}, "{0: background, 128: class_1, 255: class_2}"),
        (smoothed(levels(0, 128, 255), 1), ".png", {}, "{0: background, 128: class_1, 255: class_2}"),
        (smoothed(levels(0, 128, 255), 2), ".png", {}, "{0: background, 128: class_1, 255: class_2}"),
        (smoothed(levels(0, 255, 128), 1.5), ".png", {}, "{0: background, 128: class_1, 255: class_2}"),
        (lambda n, mask: noise(n, (8, 8, 3)).repeat(6, 0).repeat(6, 1), ".png", {}, "neither class numbers nor a few"),
        (levels(0, 29, 255), ".png", {}, "{0: background, 29: class_1, 255: class_2}"),
        (lambda n, mask: noise(n + 9, mask.shape), ".jpg", {}, "look like photographs"),
        (lambda n, mask: noise(n + 9, mask.shape), ".png", {}, "look like photographs"),
        (lambda n, mask: mask if n else (mask > 0) * np.uint8(255), ".png", {}, "0.png hold only 0 and 255"),
        (levels(0, 0, 0), ".png", {"classes": 2}, "the masks hold only 0"),
        (levels(0, 128, 255), ".png", {"classes": 2}, "the masks have 3 (0, 128, 255), not 2"),
        (levels(0, 128, 255), ".png", {"mask_values": {0: "a", 255: "b"}}, "0.png has the label 128, but classes have"),
        (levels(0, 0.5, 1, dtype=np.float32), ".tif", {}, "a mask must hold whole numbers"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_key_to_set(tmp_path, paint, ending, data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        opened_masks(tmp_path, shapes(3), paint, ending, **data)


@pytest.mark.parametrize("value", [1, 3, 77, 254])
def test_a_stray_pixel_is_no_class(tmp_path, value):
    def paint(n, mask):
        stored = mask * np.uint8(255)
        if n == 0:
            stored[(15, 13) if value > 127 else (0, 40)] = value
        return stored

    np.testing.assert_array_equal(loaded(opened_masks(tmp_path, masks := shapes(2), paint))[1], masks)


def test_the_suggested_key_reads_blurred_masks_of_three_levels(tmp_path):
    values = {0: "background", 128: "cytoplasm", 255: "nucleus"}
    data = opened_masks(tmp_path, masks := shapes(3), levels(0, 128, 255), ".jpg", mask_values=values)
    assert data.classes == tuple(values.values()) and (loaded(data)[1] == masks).mean() > 0.995


@pytest.mark.parametrize(
    ("paint", "data", "expected", "classes"),
    [
        (levels(0, 1, 255), {}, (0, 1, -1), 2),
        (levels(0, 15, 255), {}, (0, 15, -1), 16),
        (levels(0, 1, 65535, dtype=np.uint16), {}, (0, 1, -1), 2),
        (levels(0, 1, 2), {"ignore_label": 0}, (-1, 1, 2), 3),
        (levels(0, 128, 255), {"ignore_label": 128}, (0, -1, 1), 2),
        (levels(0, 128, 255), {"mask_values": {255: "b", 128: "ignore", 0: "a"}}, (0, -1, 1), 2),
        (levels(0, 128, 255), {"mask_values": "numbers"}, (0, 128, -1), 129),
        (levels(BLACK, RED, BLUE), {"mask_values": {"#000000": "a", "#DC1414": "b", "other": "ignore"}}, (0, 1, -1), 2),
    ],
)
def test_white_is_ignored_only_beside_class_numbers_and_the_share_is_told(tmp_path, paint, data, expected, classes):
    found = opened_masks(tmp_path, masks := shapes(3), paint, **data)
    labels = np.array(expected)[masks]
    np.testing.assert_array_equal(loaded(found)[1], labels)
    assert (len(found.classes), census(found)["ignored"]) == (classes, pytest.approx((labels < 0).mean()))
    assert f"{(labels < 0).mean():.1%} of the masks' pixels are ignored" in found.notes[-1]


def test_instance_numbers_are_remarked_on_and_can_be_one_class(tmp_path):
    paint = lambda n, mask: mask * np.uint16(7 * n + 1)  # noqa: E731
    masks = shapes(3)
    assert "most of the classes have no pixels" in opened_masks(tmp_path, masks, paint).notes[0]
    data = opened_masks(tmp_path, masks, paint, mask_values={0: "background", "other": "object"})
    np.testing.assert_array_equal(loaded(data)[1], masks > 0)


@pytest.mark.parametrize(
    "stored",
    [shapes(2) * 255, shapes(2) > 0, shapes(2).astype("f4"), shapes(2)[:, None] * np.uint16(65535)],
    ids=["0-255", "bool", "float", "channel-first"],
)
def test_masks_in_arrays_are_read_alike(tmp_path, stored):
    np.savez(tmp_path / "d.npz", images=noise(0, (6, SIDE, SIDE)), masks=stored)
    np.testing.assert_array_equal(
        loaded(opened(tmp_path / "d.npz", task="segmentation", image_size=None))[1], shapes(2)
    )


def test_truth_values_that_tifffile_wrote_are_not_inverted(tmp_path):
    opened_masks(tmp_path, masks := shapes(2), levels(0, 1), ".tif")
    for n, mask in enumerate(masks):
        tifffile.imwrite(tmp_path / "masks" / f"{n}.tif", mask > 0)
    np.testing.assert_array_equal(loaded(opened(tmp_path, task="segmentation", image_size=SIDE))[1], masks)


def test_a_turn_that_only_the_images_have_is_remarked_on(tmp_path):
    opened_masks(tmp_path, shapes(2), levels(0, 1))
    exif = Image.Exif()
    exif[274] = 3
    save(tmp_path / "images" / "2.png", noise(2, (SIDE, SIDE)), exif=exif)
    assert re.match(r"1 images are turned by an EXIF.*2\.png", opened(tmp_path, task="segmentation").notes[0])


def test_what_was_found_is_followed_from_the_stored_spec_and_found_again_for_a_new_job(tmp_path):
    found = opened_masks(tmp_path, shapes(3), levels(0, 128, 255)).spec
    stored = parse_spec(dump_spec(validate_spec({"model": {"arch": "unet"}, "data": found})))
    assert (stored.data.mask_values, stored.data.classes) == ({"0": "0", "128": "128", "255": "255"}, 3)
    assert open_dataset(stored).spec == stored.data == found
    opened_masks(tmp_path, shapes(2), levels(0, 255))
    assert (len(open_dataset(stored).classes), len(open_dataset(without_found(stored)).classes)) == (3, 2)
    edited = parse_spec(
        dump_spec(stored).replace("'255': '255'", "'255': nucleus").replace("'128': '128'", "'128': '0'")
    )
    assert open_dataset(without_found(edited)).classes == ("0", "nucleus")
