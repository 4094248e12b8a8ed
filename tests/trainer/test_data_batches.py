"""What a step means: its samples, each rank's share, and the pixels that the model gets."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from fusefleet.configs.sections.augment import Flip, PadCrop
from fusefleet.configs.spec import validate_spec
from fusefleet.trainer.data.draws import permutation
from fusefleet.trainer.data.holdout import by_position
from fusefleet.trainer.data.loader import fill
from fusefleet.trainer.data.opening import open_dataset
from fusefleet.trainer.data.sampling import eval_batches, share, total_steps, train_batches

BOTH = (Flip(), PadCrop(padding=2))


def job(seed=0, train=None, **data):
    data = data if "path" in data else {"builtin": "synthetic"} | data
    return validate_spec({"seed": seed, "model": {"arch": "resnet20"}, "data": data, "train": train or {}})


def dataset_of(folder, pixels, **data):
    np.savez(folder / "d.npz", **{"train/images": pixels, "train/labels": np.arange(len(pixels)) % 3})
    return open_dataset(job(path=str(folder / "d.npz"), val_fraction=0, **data))


def filled(dataset, samples, **options):
    images = np.full((len(samples) + 1, *np.roll(dataset.input_shape, -1)), np.nan, np.float32)
    labels = np.full(len(samples) + 1, -1, np.int32)
    fill(dataset, dataset.train, np.array(samples, np.int64), images, labels, **options)
    assert np.isnan(images[-1]).all() and labels[-1] == -1
    return images[:-1], labels[:-1]


def normalised(dataset, pixels):
    rule = dataset.preprocessing
    return (pixels.astype(np.float64) * rule.scale - rule.mean) / rule.std


def test_unshuffled_steps_take_samples_in_order():
    batches = train_batches(job(shuffle=False, train={"steps": 4, "batch_size": 2}), 5)
    assert [(batch.step, batch.epoch, batch.samples.tolist(), batch.ends_epoch) for batch in batches] == [
        (1, 1, [0, 1], False),
        (2, 1, [2, 3], False),
        (3, 1, [4], True),
        (4, 2, [0, 1], False),
    ]


def test_each_epoch_is_a_new_order_that_any_step_can_rejoin():
    def order(spec, first_step=1):
        return np.concatenate([batch.samples for batch in train_batches(spec, 50, first_step)]).tolist()

    train = {"epochs": 2, "batch_size": 8}
    spec = job(train=train)
    whole = order(spec)
    assert total_steps(spec.train, 50) == 14
    assert sorted(whole[:50]) == sorted(whole[50:]) == list(range(50))
    assert whole[:50] != whole[50:]
    assert order(spec, first_step=10) == whole[64:]
    assert order(job(train=train | {"batch_size": 7})) == whole != order(job(seed=1, train=train))


def test_the_order_never_changes_between_releases():
    assert permutation(0, "order", 1, 8).tolist() == [2, 7, 3, 6, 4, 0, 1, 5]


@pytest.mark.parametrize("count", [0, 1, 4, 5, 128])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_shares_are_array_splits(count, ranks):
    samples = np.arange(count)
    expected = [part.tolist() for part in np.array_split(samples, ranks)]
    assert [share(samples, rank, ranks).tolist() for rank in range(ranks)] == expected


def test_evaluation_counts_each_sample_once():
    seen = [share(batch, rank, 4) for batch in eval_batches(5, 3) for rank in range(4)]
    assert np.concatenate(seen).tolist() == [0, 1, 2, 3, 4]


def test_hold_out_is_stratified_seeded_and_spares_rare_classes():
    labels = np.repeat([0, 1, 3, 4], [100, 50, 9, 1])
    assert np.bincount(labels[by_position(labels, 0.2, seed=0)], minlength=5).tolist() == [20, 10, 0, 2, 0]
    assert np.bincount(labels[~by_position(labels, 0.999, seed=0)]).tolist() == [1, 1, 0, 1, 1]
    assert by_position(labels, 0.001, seed=0).sum() == 1
    assert (by_position(labels, 0.2, seed=0) != by_position(labels, 0.2, seed=1)).any()


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f2", "f8"])
def test_fill_gathers_and_normalises(tmp_path, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 13, 5, 3)).astype(dtype)
    dataset = dataset_of(tmp_path, pixels)
    images, labels = filled(dataset, [5, 0, 5])
    np.testing.assert_allclose(images, normalised(dataset, pixels[[5, 0, 5]]), atol=1e-5)
    assert labels.tolist() == [2, 0, 2]
    assert filled(dataset, [], augment=BOTH)[0].size == 0


def test_float_images_are_used_as_they_are(tmp_path):
    pixels = np.array([1e-3, -7, np.inf, np.nan], np.float32).reshape(1, 2, 2, 1)
    np.testing.assert_array_equal(filled(dataset_of(tmp_path, pixels), [0])[0], pixels)


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_gives_every_flipped_crop_and_nothing_else(tmp_path, channels):
    image = np.random.default_rng(0).integers(1, 256, (4, 19, channels), np.uint8)
    dataset = dataset_of(tmp_path, np.stack([image] * 2000))
    padded = normalised(dataset, np.pad(image, ((2, 2), (2, 2), (0, 0))))
    crops = np.array([padded[y : y + 4, x : x + 19][:, ::way] for y in range(5) for x in range(5) for way in (1, -1)])
    images, _ = filled(dataset, range(2000), epoch=1, augment=BOTH)
    matches = np.array([np.abs(images - crop).max((1, 2, 3)) < 1e-5 for crop in crops])
    assert (matches.sum(0) == 1).all()
    assert matches.sum(1).min() > 15  # 40 are expected


def test_augmentation_depends_on_epoch_and_sample_alone():
    dataset = open_dataset(job(samples=20, image_size=8))
    whole, _ = filled(dataset, range(12), epoch=3, augment=BOTH)
    np.testing.assert_array_equal(filled(dataset, [11, 4], epoch=3, augment=BOTH)[0], whole[[11, 4]])
    assert (filled(dataset, range(12), epoch=4, augment=BOTH)[0] != whole).any()


def test_fill_allocates_nothing_large_and_checks_its_buffers():
    dataset = open_dataset(job(samples=40, image_size=128))
    images, labels = filled(dataset, range(32))
    tracemalloc.start()
    fill(dataset, dataset.train, np.arange(32), images, labels, epoch=1, augment=BOTH)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < images[0].nbytes / 4
    with pytest.raises(ValueError, match="33 samples need"):
        fill(dataset, dataset.train, np.arange(33), images, labels)


def test_the_loader_works_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()  # no folder can be made under a file, even by root
    environment = os.environ | {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator",  # as if the package were read-only
        "XDG_CACHE_HOME": str(tmp_path / "file"),
    }
    code = "from fusefleet.trainer.data.pixels import blend; print(blend.stats.cache_path)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "None\n"


@pytest.mark.parametrize(
    ("samples", "keys", "sizes"),
    [
        (97, {}, [24, 24, 24, 25]),
        (96, {}, [32, 32, 32]),
        (33, {}, [16, 17]),
        (5, {}, [5]),
        (97, {"last_batch": "short"}, [32, 32, 32, 1]),
    ],
)
def test_no_shuffled_batch_is_tiny(samples, keys, sizes):
    batches = [batch.samples for batch in train_batches(job(train={"epochs": 1, "batch_size": 32} | keys), samples)]
    assert [len(batch) for batch in batches] == sizes
    assert sorted(np.concatenate(batches)) == list(range(samples))
