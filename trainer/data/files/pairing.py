"""Finds a folder's images and masks, and the patterns that pair them."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.reading import SplitLocation
from fusefleet.trainer.data.files.decoding import decode
from fusefleet.trainer.data.files.form import Form
from fusefleet.trainer.data.files.mask_files import index_mask
from fusefleet.trainer.data.files.raw import Raw, UnreadableError
from fusefleet.trainer.data.files.tree import Tree, below, join, name_of, without_ending
from fusefleet.trainer.data.masks.values import distances
from fusefleet.trainer.data.names import Role, role_named, splits_among, words

_MAX_DEPTH = 4  # of the folders whose names are read
_PROBES = 200  # masks whose names are tried
_THUMBNAIL = Form(size=(512, 512), resize="shrink", interpolation="nearest")


class _Folder(NamedTuple):
    path: str  # with a star where several lie side by side, as in `*/images`
    split: str
    role: Role | None


def find_pairs(tree: Tree, top: str) -> dict[str, SplitLocation]:
    """Where the images and masks are, for each split that has masks."""
    return {split: _choose(tree, choices) for split, choices in _choices(tree, top)}


def holds_pairs(tree: Tree, top: str) -> bool:
    """Whether the folder surely holds images and masks, and not classes such as `picture_frame` and `ski_mask`."""
    return any(_are_masks(tree, place) for _, some in _choices(tree, top) for place in some)


def masks_among(tree: Tree, folder: str) -> list[str]:
    """The masks in `folder` that lie beside their images."""
    places = [place for place in _pairings_within(tree, folder) if _are_masks(tree, place)]
    # An image with several objects may have `7_mask.png` and `7_mask_1.png`.
    patterns = [(place.labels or "").replace(".*", "*") for place in places]
    return list(dict.fromkeys(path for pattern in patterns for path in tree.matches(pattern)))


def suggest_keys(place: SplitLocation) -> str:
    """The spec keys that select this place, for a message. A star replaces the split's name, to match all splits."""
    split = r"(?i)(?<![a-z])(train|test|val)(ing|id|idation)?(?![a-z])"
    images, masks = (re.sub(split, "*", text or "", count=1) for text in (place.images, place.labels))
    return f'`data.images: "{images}"` and `data.masks: "{masks}"`'


def _choices(tree: Tree, top: str) -> Iterator[tuple[str, list[SplitLocation]]]:
    by_split = defaultdict(list)
    for folder in _folders(tree, top, "train", None, 0):
        by_split[folder.split].append(folder)
    for split, folders in by_split.items():
        masks = [one.path for one in folders if one.role == "labels"]
        images = [one.path for one in folders if one.role == "images"]
        images = images or [one.path for one in folders if one.role is None]
        if masks and images:
            choices = [place for one in images for other in masks for place in _pairings(tree, one, other)]
            yield (
                split,
                choices or [SplitLocation(images=images[0], labels=masks[0])],
            )  # if nothing pairs up, listing this place reports what is missing
        else:
            within = [place for one in images[:50] for place in _pairings_within(tree, one)]
            if choices := within or list(_unnamed_pairings(tree, folders)):
                yield split, choices


def _unnamed_pairings(tree: Tree, folders: list[_Folder]) -> Iterator[SplitLocation]:
    """Pairs two folders whose names give no hint, if the pixels clearly show which holds the masks."""
    both = [one.path for one in folders] if folders[1:] or "*" in folders[0].path else tree.folders(folders[0].path)
    for images, masks in (both, both[::-1]) if len(both) == 2 else ():
        yield from (one for one in _pairings(tree, images, masks) if _look_like_masks(tree, one, is_named=False))


def _are_masks(tree: Tree, place: SplitLocation) -> bool:
    """images/ beside masks/, and `7.png` beside `7_mask.png`, leave no doubt. Other names need the pixels to agree."""
    images, masks = (name_of(path or "").lower().removesuffix("s") for path in (place.images, place.labels))
    is_plain = (images == "image" and masks in ("mask", "label", "annotation")) or (
        "*" in masks and "mask" in words(masks)
    )
    return is_plain or _look_like_masks(tree, place)


def _folders(tree: Tree, folder: str, split: str, role: Role | None, depth: int) -> list[_Folder]:
    """The deepest folders that have a split or a role, from their own name or from a parent's."""
    inner = tree.folders(folder) if depth < _MAX_DEPTH else []
    splits, roles = splits_among(map(name_of, inner)), {path: role_named(name_of(path)) for path in inner}
    if role and len(set(roles.values()) - {None}) < 2:  # masks/img/ still holds masks
        is_named = all(roles.values()) and (len(inner) == 1 or (role == "labels" and 1 < len(inner) < 4))
        is_wrapper = is_named and not tree.contents(folder).images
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


def _pairings(tree: Tree, images: str, masks: str) -> Iterator[SplitLocation]:
    mask_keys = _keys(tree, masks)
    image_keys = [key for path, key in _keys(tree, images).items() if path not in mask_keys]
    return _patterns(images, image_keys, masks, list(mask_keys.values()))


def _pairings_within(tree: Tree, folder: str) -> Iterator[SplitLocation]:
    """Patterns for images and masks in one folder: `7.png` beside `7_mask.png`, or `001.bmp` beside `001.png`."""
    keys = _keys(tree, folder)
    names = Counter(map(name_of, keys.values()))
    if len(names) < 8 and len(keys) > 2 * len(names):  # a folder for each sample, with image.png and mask.png
        images, masks = (
            [n for n in names if role_named(n) == role and len(words(n)) == 1] for role in ("images", "labels")
        )
        yield from (
            SplitLocation(images=join(folder, f"*/{one}.*"), labels=join(folder, f"*/{other}.*"))
            for one in images
            for other in masks
        )
    if 0 < len(set(keys.values())) <= 0.6 * len(keys):
        endings = [ending for ending, _ in Counter(path.rpartition(".")[2] for path in keys).most_common(2)]
        first, second = (join(folder, f"*.{ending}") for ending in (endings[0], endings[-1]))
        place = SplitLocation(images=first, labels=second)
        yield place if _look_like_masks(tree, place) else SplitLocation(images=second, labels=first)
    # A sample of the names is checked for a mask word first, since parsing all names of a large folder is slow.
    elif any(role_named(name_of(key)) == "labels" for key in _sample(list(keys.values()))):
        is_mask = {key: role_named(name_of(key)) == "labels" for key in keys.values()}
        images, masks = ([key for key in is_mask if is_mask[key] == wanted] for wanted in (False, True))
        yield from _patterns(folder, images, folder, masks)


def _patterns(images: str, image_keys: list[str], masks: str, mask_keys: list[str]) -> Iterator[SplitLocation]:
    """Each way in which at least half of the images, or of the masks, find their partner."""
    if not image_keys or not mask_keys:
        return
    is_nested = all("/" in key for key in mask_keys) and "*" not in masks
    names = [name_of(key) for key in image_keys]
    prefix = _common_start(names).rstrip("0123456789")
    suffix = _common_start([name[len(prefix) :][::-1] for name in names])[::-1].lstrip("0123456789")
    for own in dict.fromkeys([("", ""), ("", suffix), (prefix, ""), (prefix, suffix)]):
        cores = {key[: key.rfind("/") + 1] + name_of(key)[len(own[0]) :].removesuffix(own[1]) for key in image_keys}
        probes = _sample(mask_keys)
        counts = Counter(affixes for key in probes for affixes in _affixes(key, cores))
        enough = len(probes) / 2 * min(len(cores) / len(mask_keys), 1)
        if found := [affixes for affixes, count in counts.most_common() if count >= enough]:
            for affixes in [("", "")] if ("", "") in found else found:
                nested = is_nested and bool(own[0] or affixes[0])
                yield SplitLocation(images=_pattern(images, *own, nested), labels=_pattern(masks, *affixes, nested))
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


def _sample(items: Sequence[str], count: int = _PROBES) -> Sequence[str]:
    """A sample from all over the list. The stride is odd, so that alternating images and masks are both included."""
    return items[:: len(items) // count | 1]


def _look_like_masks(tree: Tree, place: SplitLocation, *, is_named: bool = True) -> bool:
    """Whether the masks have far fewer values than the images, or blur between large areas of one value."""

    def look(paths: Sequence[str], *, needs_levels: bool) -> tuple[float, float]:
        """The number of values and the share of pixels inside areas, as means of a few files."""
        found = []
        for path in _sample(paths, 3)[:4]:
            with suppress(UnreadableError):
                pixels = decode(tree.root / path, _THUMBNAIL).pixels
                _, entries = index_mask(Raw(pixels=pixels, own_size=(pixels.shape[0], pixels.shape[1])))
                areas = entries["solid"].sum() / entries["pixels"].sum()
                found.append((len(entries), 0.0 if needs_levels and not _has_second_level(entries) else areas))
        return tuple(np.mean(found, axis=0)) if found else (math.inf, 0.0)

    masks = tree.matches(place.labels or "")
    says_more = not all(role_named(word) or splits_among([word]) for word in words(name_of(place.labels or "")))
    if tree.holds_volumes:  # volumes are too large to decode for this check
        return is_named and not says_more
    values, areas = look(list(masks), needs_levels=says_more or not is_named)  # `ski_mask` says more than `mask`
    if values > 32 and areas < 0.25:
        return False
    own_values, own_areas = look([path for path in tree.matches(place.images) if path not in masks], needs_levels=False)
    if is_named:
        return (values <= 32 and own_values > 2 * values) or areas > own_areas + 0.1
    return own_areas < 0.2 and ((values <= 16 and own_values > 4 * values) or areas > 0.6)


def _has_second_level(entries: np.ndarray) -> bool:
    """Whether the foreground has few values, or one dominant value, as in a mask but not in a photograph on white."""
    rest = entries[distances(entries["value"], entries["value"][entries["pixels"].argmax()]) > 32]
    if len(rest) <= 32:
        return True
    is_near = distances(rest["value"], rest["value"][rest["pixels"].argmax()]) <= 8
    return bool(rest["pixels"][is_near].sum() > 0.25 * rest["pixels"].sum())


def _choose(tree: Tree, choices: list[SplitLocation]) -> SplitLocation:
    """The shallowest of the choices, since a deeper one is likely a nested copy of the data. A tie is refused."""

    def depth(place: SplitLocation) -> int:
        return without_ending(place.labels or "").count("/")

    nearest = [place for place in choices if depth(place) == min(map(depth, choices))]
    if len(nearest) > 1:
        ways = [f"{place.images} with {place.labels}" for place in nearest]
        raise InputError(
            f"{tree.root} has several sets of images and masks: {some(ways)}. Choose, as in {suggest_keys(nearest[0])}"
        )
    return nearest[0]
