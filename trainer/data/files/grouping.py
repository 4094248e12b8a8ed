"""The groups of `split.group_by`, and the files that a user's own splits share."""

import filecmp
import os
import re
from contextlib import suppress

import numpy as np

from fusefleet.configs.errors import InputError, some
from fusefleet.configs.sections.reading import NamePattern
from fusefleet.trainer.data.contents import Part
from fusefleet.trainer.data.files.decoding import checksums
from fusefleet.trainer.data.files.entries import Entry, Listing
from fusefleet.trainer.data.files.screening import pictures
from fusefleet.trainer.data.files.tree import name_of, shown
from fusefleet.trainer.data.names import class_name, role_named, split_named


def groups_by_split(listing: Listing) -> dict[str, list[str]]:
    """Each sample's group, by split; empty without grouping. A group in both `train` and another split is refused."""
    by = listing.data.split.group_by
    if by is None and not (listing.data.columns and listing.data.columns.group):
        return {}
    groups = {split: [_group(entry, by) for entry in entries] for split, entries in listing.splits.items()}
    for split in groups.keys() - {"train"}:
        if shared := sorted(set(groups.get("train", ())) & set(groups[split])):
            raise InputError(
                f"data.split.group_by: the data's own `train` and `{split}` splits both have the groups "
                f"{some(list(map(shown, shared)))}; move them to one side"
            )
    return groups


def _group(entry: Entry, by: NamePattern | int | str | None) -> str:
    if isinstance(by, NamePattern):
        if not (match := re.search(by.pattern, name_of(entry.path)) or re.search(by.pattern, entry.path)):
            raise InputError(f"data.split.group_by: the pattern does not match {shown(entry.path)}")
        return match[bool(match.re.groups)] or ""
    if entry.group is not None:
        return " ".join(entry.group.casefold().split())
    if by != "folder":
        raise InputError(
            f"data.split.group_by: `{by}` is a column, and this data has no table; use `folder` or a pattern"
        )
    # benign/ann/ and malignant/ann/images/ are one patient's.
    names = [name for name in entry.path.split("/")[:-1] if class_name(name) != entry.label and not split_named(name)]
    return "/".join([name for name in names if any(map(str.isdigit, name)) or role_named(name) != "images"])


def copies_in_test_split(listing: Listing, train: Part) -> list[str]:
    """Warns of test images that are copies of training images. Only files of matching size are read, none decoded."""
    source, tests, copies = pictures(train.images), listing.splits.get("test", []), []
    records = source.survey.records[train.rows] if tests else np.zeros(0, source.survey.records.dtype)
    sizes, by_crc = (
        set(records["file_bytes"].tolist()),
        dict(zip(records["file_crc"].tolist(), train.rows, strict=False)),
    )
    for entry in tests:
        with suppress(OSError):
            if os.path.isfile(path := listing.folder / entry.path) and path.stat().st_size in sizes:
                row = by_crc.get(checksums(path)[0])
                copies += [shown(entry.path)] if row is not None and filecmp.cmp(path, source.path(row), False) else []
    if not copies:
        return []
    return [f"{len(copies):,} of the {len(tests):,} test images are also training images: {some(copies, 3)}"]
