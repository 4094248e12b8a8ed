"""Finds a folder's images and masks, and the patterns that pair them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.reading import Place
from fusefleet.trainer.data.files.decoding import Form, UnreadableError, decode
from fusefleet.trainer.data.files.tree import Tree, below, join, name_of, without_ending
from fusefleet.trainer.data.names import Role, role_named, splits_among

_MAX_DEPTH = 4  # of the folders whose names are read
_PROBES = 200  # masks whose names are tried


class _Folder(NamedTuple):
    path: str  # with a star where several lie side by side, as in `*/images`
    split: str
    role: Role | None


def find_pairs(tree: Tree, top: str, *, only_if_sure: bool = False) -> dict[str, Place] | None:
    """The places of each split that has masks. With `only_if_sure`, the data may well be class folders instead."""
    by_split = defaultdict(list)
    for folder in _folders(tree, top, "train", None, 0):
        by_split[folder.split].append(folder)
    places = {}
    for split, folders in by_split.items():
        masks = [one.path for one in folders if one.role == "labels"]
        named = [one.path for one in folders if one.role == "images"]
        images = named or [one.path for one in folders if one.role is None]
        is_plain = any(name_of(one).lower() == "images" for one in named) and len(folders) == 2 and masks
        if masks:
            choices = [place for one in images for other in masks for place in _pairings(tree, one, other)]
        else:
            choices = [place for one in images[:50] for place in _pairings_within(tree, one)]
        if only_if_sure:
            if is_plain or any((named and masks) or _look_like_masks(tree, place) for place in choices):
                return {}
        elif choices or (masks and images):
            places[split] = _choose(tree, choices or [Place(images=images[0], labels=masks[0])])
    return places or None


def _folders(tree: Tree, folder: str, split: str, role: Role | None, depth: int) -> list[_Folder]:
    """The deepest folders whose names, or those above them, say something."""
    inner = tree.folders(folder) if depth < _MAX_DEPTH else []
    splits, roles = splits_among(map(name_of, inner)), {path: role_named(name_of(path)) for path in inner}
    if role and len(set(roles.values()) - {None}) < 2:  # masks/img/ still holds masks
        is_wrapper = len(inner) == 1 and roles[inner[0]] and not tree.contents(folder).images
        roles = dict.fromkeys(inner, role)
        if not splits and not is_wrapper:
            return [_Folder(folder, split, role)]
    found = [
        one for path in inner for one in _folders(tree, path, splits.get(name_of(path), split), roles[path], depth + 1)
    ]
    if all((one.split, one.role) == (split, None) for one in found):
        return [_Folder(folder, split, role)]
    loose = [_Folder(folder, split, role)] if tree.contents(folder).images else []
    return loose + _merged(folder, found)


def _merged(folder: str, found: list[_Folder]) -> list[_Folder]:
    """`a/images` and `b/images` become `*/images`."""
    alike = defaultdict(list)
    for one in found:
        first, _, rest = below(folder, one.path).partition("/")
        says_nothing = rest and not role_named(first) and not splits_among([first])
        alike[(rest, one.split, one.role) if says_nothing else one].append(one)
    return [ones[0]._replace(path=join(folder, f"*/{key[0]}")) if ones[1:] else ones[0] for key, ones in alike.items()]


def _keys(tree: Tree, folder: str) -> dict[str, str]:
    return {path: "/".join(parts) for path, parts in tree.matches(folder).items()}


def _pairings(tree: Tree, images: str, masks: str) -> Iterator[Place]:
    mask_keys = _keys(tree, masks)
    image_keys = [key for path, key in _keys(tree, images).items() if path not in mask_keys]
    return _patterns(images, image_keys, masks, list(mask_keys.values()))


def _pairings_within(tree: Tree, folder: str) -> Iterator[Place]:
    """For `7.png` beside `7_mask.png`, or `001.bmp` beside `001.png`."""
    keys = _keys(tree, folder)
    if 0 < len(set(keys.values())) <= 0.6 * len(keys):
        endings = [ending for ending, _ in Counter(path.rpartition(".")[2] for path in keys).most_common(2)]
        first, second = (join(folder, f"*.{ending}") for ending in (endings[0], endings[-1]))
        place = Place(images=first, labels=second)
        yield place if _look_like_masks(tree, place) else Place(images=second, labels=first)
    # The word must be there at all: reading every name of a large folder of classes is slow.
    elif any(role_named(name_of(key)) == "labels" for key in _spread(list(keys.values()))):
        is_mask = {key: role_named(name_of(key)) == "labels" for key in keys.values()}
        images, masks = ([key for key in is_mask if is_mask[key] == wanted] for wanted in (False, True))
        yield from _patterns(folder, images, folder, masks)


def _patterns(images: str, image_keys: list[str], masks: str, mask_keys: list[str]) -> Iterator[Place]:
    """Each way in which at least half of the images, or of the masks, find their partner."""
    if not image_keys or not mask_keys:
        return
    is_nested = all("/" in key for key in mask_keys) and "*" not in masks
    names = [name_of(key) for key in image_keys]
    prefix = _common_start(names).rstrip("0123456789")
    suffix = _common_start([name[len(prefix) :][::-1] for name in names])[::-1].lstrip("0123456789")
    for own in dict.fromkeys([("", ""), ("", suffix), (prefix, ""), (prefix, suffix)]):
        cores = {key[: key.rfind("/") + 1] + name_of(key)[len(own[0]) :].removesuffix(own[1]) for key in image_keys}
        probes = _spread(mask_keys)
        counts = Counter(affixes for key in probes for affixes in _affixes(key, cores))
        enough = len(probes) / 2 * min(len(cores) / len(mask_keys), 1)
        if found := [affixes for affixes, count in counts.most_common() if count >= enough]:
            for affixes in [("", "")] if ("", "") in found else found:
                nested = is_nested and bool(own[0] or affixes[0])
                yield Place(images=_pattern(images, *own, nested), labels=_pattern(masks, *affixes, nested))
            return


def _common_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  (letter by letter is what is wanted)


def _affixes(key: str, cores: set[str]) -> Iterator[tuple[str, str]]:
    """What comes before and after an image's name in this mask's. A number is never cut in two."""
    folder, name = key[: key.rfind("/") + 1], name_of(key)
    cuts = [n for n in range(len(name) + 1) if not (0 < n < len(name) and name[n - 1 : n + 1].isdigit())]
    for start in cuts:
        for end in cuts:
            if start < end and folder + name[start:end] in cores:
                yield name[:start], name[end:]


def _pattern(folder: str, prefix: str, suffix: str, is_nested: bool) -> str:
    if not (prefix or suffix or is_nested):
        return folder
    return join(folder, f"{'*/' * is_nested}{prefix}*{suffix}.*")


def _spread(items: Sequence[str], count: int = _PROBES) -> Sequence[str]:
    """From all over the list, by an odd stride, so that files which take turns are all met."""
    return items[:: len(items) // count | 1]


def _look_like_masks(tree: Tree, place: Place) -> bool:
    """Whether the masks have larger areas of one value than the images have."""

    def evenness(paths: Sequence[str]) -> float:
        shares = []
        for path in _spread(paths, 3)[:4]:
            with suppress(UnreadableError):
                entries = decode(tree.root / path, Form(is_mask=True)).entries
                shares.append(entries["solid"].sum() / entries["pixels"].sum())
        return sum(shares) / max(len(shares), 1)

    masks = tree.matches(place.labels or "")
    images = [path for path in tree.matches(place.images) if path not in masks]
    return evenness(list(masks)) > evenness(images) + 0.1


def _choose(tree: Tree, choices: list[Place]) -> Place:
    """A copy of the data inside itself lies deeper than the data does."""

    def depth(place: Place) -> int:
        return without_ending(place.labels or "").count("/")

    nearest = [place for place in choices if depth(place) == min(map(depth, choices))]
    if len(nearest) > 1:
        ways = [f"{place.images} with {place.labels}" for place in nearest]
        raise InputError(
            f"{tree.root} has several sets of images and masks: {some(ways)}. Choose, as in "
            f'`data.images: "{nearest[0].images}"` and `data.masks: "{nearest[0].labels}"`'
        )
    return nearest[0]
