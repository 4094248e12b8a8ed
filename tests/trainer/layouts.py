"""The same few samples in any layout, and a check that a data set holds just them."""

import re

import numpy as np

from tests.trainer.photos import loaded, noise, save

NUMBERS = {"train": range(1, 13), "val": range(13, 17), "test": range(17, 20)}
CLASSES = ("ant", "bee")


def mask_of(n):
    mask = np.zeros((24, 24), np.uint8)
    mask[2:12, : n + 2] = 1
    return mask


def _keys(n, split, names):
    keys = {"n": n, "label": CLASSES[n % 2], "half": n // 7, "third": n % 3, "odd": n % 2, "even": 1 - n % 2}
    flags = {"is_odd": n % 2 == 1, "is_even": n % 2 == 0, "is_val": split == "val"}
    return keys | flags | {"split": names.get(split, split), "folder": split}


def write(folder, images, masks=None, **names):
    """Each pattern takes `n`, `label` and `split`, which `names` may rename. With no `split` in it, only `train` is."""
    for split, numbers in NUMBERS.items() if "{split}" in images else [("train", NUMBERS["train"])]:
        for n in numbers:
            keys = _keys(n, split, names)
            save(folder / images.format(**keys), noise(n, (24, 24, 3)))
            if masks:
                save(folder / masks.format(**keys), mask_of(n))
    return folder


def numbers_in(split):
    return [int(re.findall(r"\d+", name.rpartition("/")[2])[0]) for name in split.names(np.arange(len(split)))]


def assert_samples(data, has_splits):
    for name, split in {"train": data.train, "val": data.val}.items() if has_splits else [("train", data.train)]:
        numbers = numbers_in(split)
        assert sorted(numbers) == list(NUMBERS[name])
        if split.masks:
            np.testing.assert_array_equal(loaded(data, split)[1], [mask_of(n) for n in numbers])
        else:
            assert [data.classes[label] for label in split.labels] == [CLASSES[n % 2] for n in numbers]


def table(folder, header, row, name="train.csv", splits=("train",), **names):
    keys = [_keys(n, split, names) for split in splits for n in NUMBERS[split]]
    (folder / name).write_text("\n".join([*filter(None, [header]), *(row.format(**one) for one in keys)]) + "\n")
    return folder / name
