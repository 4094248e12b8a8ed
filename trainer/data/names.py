"""What the name of a folder, a column or an array says that it holds."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

Role = Literal["images", "labels"]

# The names that need no guess.
PLAIN_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLITS = PLAIN_SPLITS | {
    "tr": "train",
    "validate": "val",
    "dev": "val",
    "eval": "val",
    "trainval": "train",
    "ts": "test",
    "holdout": "test",
}
_IMAGES = {"image", "imaging", "img", "im", "input", "photo", "picture", "frame", "scan", "raw", "original"}
MASK_WORDS = {"mask", "label", "annotation", "annot", "ann", "gt", "truth", "groundtruth", "segmentation", "trimap"}
_LABELS = MASK_WORDS | {"target", "seg", "manual", "lbl", "segmented", "anno", "msk"}
_FILLERS = {"set", "data", "dataset", "split", "file", "folder", "public", "private", "x", "y"}


def words(name: str) -> list[str]:
    """`trainImages_2017` gives train and image. Numbers are left out, and so is a plural's s."""
    found: list[str] = []
    for word in map(
        str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", unicodedata.normalize("NFKC", name))
    ):
        joined = re.fullmatch(r"(train|valid|val|test)(?:ing|ation)?(set|data|annot|images?|masks?|labels?)", word)
        joined = joined or re.fullmatch(r"([xy])(train|valid|val|test)", word)
        found += joined.groups() if joined else [word]
    return [word.removesuffix("s") if word[:-1] in _IMAGES | _LABELS | _FILLERS else word for word in found]


def split_named(name: str) -> str | None:
    """The split of a name that says nothing else, such as `training_set` or `x_test`; not of `train_station`."""
    rest = [word for word in words(name) if word not in _IMAGES | _LABELS | _FILLERS]
    return _SPLITS.get(rest[0]) if len(rest) == 1 else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that has one. `cifar_train` counts only beside a counterpart such as `cifar_test`."""
    splits, alike = {}, defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in names:
        named = {_SPLITS[word] for word in words(name) if word in _SPLITS}
        if split := split_named(name):
            splits[name] = split
        elif len(named) == 1:
            rest = tuple(word for word in words(name) if word not in _SPLITS)
            alike[rest][name] = named.pop()
    for group in alike.values():
        if "train" in group.values() and len(set(group.values())) > 1:
            splits |= group
    return splits


def role_named(name: str) -> Role | None:
    found = set(words(name)) - ({"seg"} if split_named(name) else set())  # `seg_train` holds images
    if split_named(name) and found & {"x", "y"} and not found & (_LABELS | _IMAGES):
        return "labels" if "y" in found else "images"
    return "labels" if found & _LABELS else "images" if found & _IMAGES else None


def are_numbered(names: Iterable[str]) -> bool:
    """Whether they differ only in a number, as `part_1` and `part_2` do. `0` and `class_0` may well be classes."""
    stems = {tuple(words(name)) for name in names}
    return len(stems) == 1 and not stems <= {(), ("c",), ("class",)}


def class_name(text: str) -> str:
    """Normalises accents, which macOS stores apart from their letters, and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def folded(label: str) -> str:
    """A key that equates `Red ant` with `red  ant`, and `1` with `1.0`. A single letter keeps its case."""
    label = " ".join(re.sub(r"^(-?\d+)\.0+$", r"\1", label).split())
    return label.casefold() if len(label) > 1 else label


def is_fraction(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", label))


def spellings(labels: Sequence[str]) -> list[list[str]]:
    """The ways in which each class is written, the commonest first."""
    groups = defaultdict(list)
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        groups[folded(label)].append(label)
    return list(groups.values())
