"""Opening data: every format gives the same data set, and every mistake is named."""

import gzip
import re
import struct
import zipfile

import h5py
import numpy as np
import pytest

from fusefleet.configs.errors import InputError
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.opening import open_dataset
from tests.configs.capped import run_capped

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 5, 7, 3), np.uint8)
LABELS = np.arange(16, dtype=np.uint8) % 4
ARRAYS = {
    "train/images": PIXELS[:12],
    "train/labels": LABELS[:12],
    "val/images": PIXELS[12:],
    "val/labels": LABELS[12:],
}


def opened(path=None, seed=0, **data):
    data = data if path is None else data | {"path": str(path)}
    return open_dataset(validate_spec({"seed": seed, "model": {"arch": "resnet20"}, "data": data}))


def hdf5(folder, arrays, userblock_size=None, **options):
    with h5py.File(folder / "d.h5", "w", userblock_size=userblock_size) as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **options)
    return folder / "d.h5"


def npz(folder, arrays, save=np.savez):
    save(folder / "d.npz", **{key: array for key, array in arrays.items() if array is not None})
    return folder / "d.npz"


def idx(folder, arrays, suffix=""):
    for key, array in arrays.items():
        code = {"uint8": 0x08, "int16": 0x0B, "float32": 0x0D}[array.dtype.name]
        content = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
        content += array.astype(array.dtype.newbyteorder(">")).tobytes()
        name = f"{key.replace('val', 't10k').replace('/', '-')}-idx{array.ndim}-ubyte{suffix}"
        (folder / name).write_bytes(gzip.compress(content) if suffix else content)
    return folder


FORMATS = {
    "hdf5": hdf5,
    "hdf5-user-block": lambda folder, arrays: hdf5(folder, arrays, userblock_size=512),
    "hdf5-gzip": lambda folder, arrays: hdf5(folder, arrays, compression="gzip"),
    "npz": npz,
    "npz-compressed": lambda folder, arrays: npz(folder, arrays, np.savez_compressed),
    "npz-fortran": lambda folder, arrays: npz(folder, {key: np.asfortranarray(a) for key, a in arrays.items()}),
    "idx": idx,
    "idx-gzip": lambda folder, arrays: idx(folder, arrays, ".gz"),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_data(tmp_path, tmp_path_factory, write, dtype):
    arrays = {key: array.astype(dtype) if "images" in key else array for key, array in ARRAYS.items()}
    dataset = opened(write(tmp_path, arrays))
    for name, split in {"train": dataset.train, "val": dataset.val}.items():
        np.testing.assert_array_equal(split.images.array[split.rows], arrays[f"{name}/images"], strict=True)
        np.testing.assert_array_equal(split.labels, arrays[f"{name}/labels"].astype(np.int32), strict=True)
    assert (dataset.input_shape, dataset.classes) == ((3, 5, 7), ("0", "1", "2", "3"))
    assert dataset.fingerprint == opened(npz(tmp_path_factory.mktemp("plain"), arrays)).fingerprint


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "hdf5-user-block"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = FORMATS[name](tmp_path, ARRAYS)
    file = next(path.glob("train-images*")) if path.is_dir() else path
    whole = file.read_bytes()
    for size in (0, 3, 10, len(whole) // 2, len(whole) - 5):
        file.write_bytes(whole[:size])
        with pytest.raises(InputError, match=re.escape(str(file))):
            opened(path)


@pytest.mark.parametrize("key", ARRAYS)
def test_the_fingerprint_sees_one_changed_value(tmp_path, key):
    before, changed = opened(npz(tmp_path, ARRAYS)).fingerprint, ARRAYS[key].copy()
    changed.flat[-1] ^= 1
    assert opened(npz(tmp_path, ARRAYS | {key: changed})).fingerprint != before


@pytest.mark.parametrize(
    ("changes", "data", "message"),
    [
        ({"train/images": None}, {}, "d.npz has no array `train/images`; it holds train/labels"),
        ({"val/labels": None}, {}, "d.npz has no array `val/labels`"),
        ({"train/images": PIXELS[:12, 0, 0]}, {}, "train/images has the shape (12, 3); images must be"),
        ({"train/images": np.zeros((12, 8, 30, 20))}, {}, "may be N×C×H×W or N×H×W×C; set `data.channels_first"),
        ({"train/images": PIXELS[:0]}, {}, "train/images is empty"),
        ({"train/images": PIXELS[:12].astype(object)}, {}, "train/images holds values of type object"),
        ({"train/labels": np.zeros(12, complex)}, {}, "train/labels holds values of type complex128"),
        ({"train/labels": LABELS[:12] / 2}, {}, "Store class numbers as integers"),
        ({"train/labels": LABELS}, {}, "train/labels has the shape (16,), not (12,)"),
        ({"train/labels": np.arange(5, -7, -1)}, {}, "d.npz: train/labels: sample 6 has the label -1"),
        ({"train/labels": np.arange(12) << 32}, {}, "sample 1 has the label 4294967296"),
        ({"val/labels": np.array([0, 1, 4, 2])}, {}, "val/labels: sample 2 has the label 4"),
        ({}, {"classes": 3}, "train/labels: sample 3 has the label 3, but classes run from 0 to 2"),
        ({"val/images": PIXELS[12:, ..., 0]}, {}, "val/images are 1-channel uint8, but train/images are 3-channel"),
        ({}, {"channels": 1}, "data.channels: these arrays have 3"),
        ({}, {"mean": [0.5, 0.5]}, "data.mean: give one number, or one for each of the 3 channels"),
        ({}, {"augment": [{"name": "pad_crop", "padding": 6}]}, "a `padding` of 6"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        opened(npz(tmp_path, ARRAYS | changes), **data)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(InputError, match=r"none\.h5: no such file"):
        opened(tmp_path / "none.h5")
    with pytest.raises(InputError, match="has no file `train-images-idx"):
        opened(idx(tmp_path, {"train/labels": LABELS}))
    with pytest.raises(InputError, match=r"has no array `train/images`; it holds set/x"):
        opened(hdf5(tmp_path, {"set/x": PIXELS}))
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["train/images/x"] = file["train/labels/x"] = 0
    with pytest.raises(InputError, match=r"train/images/x has 0 axes"):
        opened(tmp_path / "d.h5")


def test_data_cannot_lead_to_other_files(tmp_path):
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["train"] = h5py.ExternalLink(str(hdf5(tmp_path, ARRAYS)), "train")
    with pytest.raises(InputError, match="external link"):
        opened(tmp_path / "linked.h5")
    (tmp_path / "folder").mkdir()
    for file in idx(tmp_path, ARRAYS).glob("*idx*"):
        (tmp_path / "folder" / file.name).symlink_to(file)
    with pytest.raises(InputError, match="leads out of its folder"):
        opened(tmp_path / "folder")


def test_normalisation_defaults_to_the_training_splits_own(tmp_path):
    pixels = PIXELS.astype(np.uint16) + 60_000
    pixels[..., 2] = 7
    path = npz(tmp_path, {"train/images": pixels, "train/labels": LABELS})
    dataset = opened(path, val_fraction=0.25)
    rule, train = dataset.preprocessing, pixels[dataset.train.rows] / 65535
    assert rule.scale == 1 / 65535
    np.testing.assert_allclose(rule.mean, train.mean((0, 1, 2)), rtol=1e-12)
    np.testing.assert_allclose(rule.std, [*train.std((0, 1, 2))[:2], 1], rtol=1e-9)
    assert opened(path, mean=0, val_fraction=0.25).preprocessing.mean == (0, 0, 0)


def test_val_fraction_applies_only_without_a_split(tmp_path):
    assert len(opened(npz(tmp_path, ARRAYS), val_fraction=0.5).val) == 4
    path = npz(tmp_path, {"train/images": PIXELS[..., 0], "train/labels": LABELS})
    dataset = opened(path, val_fraction=0.25)
    assert dataset.input_shape == (1, 5, 7)
    assert set(dataset.val.labels) == {0, 1, 2, 3}
    assert sorted([*dataset.train.rows, *dataset.val.rows]) == list(range(16))
    assert opened(path, val_fraction=0).val is None


def test_synthetic_data_is_seeded_small_and_learnable():
    dataset = opened(builtin="synthetic", samples=100_000, image_size=224, val_fraction=0)
    train = dataset.train
    assert (len(train), dataset.input_shape, len(dataset.classes)) == (100_000, (3, 224, 224), 10)
    assert train.images.array.nbytes <= 8 << 20
    colours = train.images.array[:, ::8, ::8].mean((1, 2))[train.rows[:200]]
    nearest = np.linalg.norm(colours[:, None] - colours[:10], axis=2).argmin(1)
    np.testing.assert_array_equal(train.labels[nearest], train.labels[:200])
    prints = [opened(builtin="synthetic", samples=8, seed=seed, val_fraction=0).fingerprint for seed in (0, 0, 1)]
    assert prints[0] == prints[1] != prints[2]


OPEN = """
    import sys
    from fusefleet.configs.spec import InputError, validate_spec
    from fusefleet.trainer.job import open_job
    try:
        dataset = open_job(validate_spec({"model": {"arch": "resnet20"}, "data": {"path": sys.argv[1]}})).data
        print(len(dataset.train), dataset.private_bytes, {"numba", "PIL", "onnx", "huggingface_hub"} & set(sys.modules))
    except InputError as error:
        print(error)
"""


def test_data_larger_than_memory_opens_without_the_compiler(tmp_path):
    idx(tmp_path, {"train/labels": np.zeros(4000, np.uint8)})
    with (tmp_path / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">HBB3I", 0, 8, 3, 4000, 1000, 1000))
        file.truncate(16 + 4000 * 1000 * 1000)  # sparse
    assert run_capped(OPEN, tmp_path) == "3600 0 set()\n"


def test_a_small_file_cannot_ask_for_all_the_memory(tmp_path):
    shape = (1 << 20, 1 << 12, 1 << 12)
    with h5py.File(hdf5(tmp_path, {"train/labels": LABELS}), "r+") as file:
        file.create_dataset("train/images", shape, "u1", compression="gzip")
    assert "GiB of memory" in run_capped(OPEN, tmp_path / "d.h5")

    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *shape)))
    assert "GiB of memory" in run_capped(OPEN, idx(tmp_path, {"train/labels": LABELS}))

    path = npz(tmp_path, {"train/labels": LABELS})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("train/images.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": shape})
    assert "cut short" in run_capped(OPEN, path)
