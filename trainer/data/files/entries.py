"""The samples that a folder or a table lists."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.data.names import PLAIN_SPLITS, splits_among, words


class Entry(NamedTuple):
    path: str  # from the listing's folder
    label: str  # a class's name, or a mask's path
    group: str | None = None  # from a table's column
    line: int = 0  # in a table
    cells: tuple[str, ...] = ()  # replaces `label` in a task with targets: the row's cells in the target columns

    @property
    def values(self) -> tuple[str, ...]:
        return self.cells or (self.label,)


@dataclass
class Listing:
    folder: Path
    data: DataSpec  # with what was found on the way
    splits: dict[str, list[Entry]] = field(default_factory=dict)  # data with no splits is all `train`
    notes: list[str] = field(default_factory=list)
    table: Path | None = None

    @property
    def where(self) -> Path:
        return self.table or self.folder

    def place(self, entry: Entry) -> str:
        """Where a sample's label comes from, for a message."""
        return f"{self.table}, line {entry.line}" if self.table else str(self.folder / entry.path)


def keep_inner_splits(listing: Listing, folders_of: Callable[[Entry], list[str]]) -> None:
    """Moves images in folders such as `2019/test/` out of the training split. A folder named as its class stays."""
    entries = listing.splits.get("train", [])
    names = {name for entry in entries for name in folders_of(entry) if name != entry.label}
    splits = {name: split for name, split in splits_among(names).items() if PLAIN_SPLITS.keys() & set(words(name))}
    if set(splits.values()) <= {"train"}:
        return
    del listing.splits["train"]
    moved: Counter[str] = Counter()
    for entry in entries:
        split = next((splits[name] for name in folders_of(entry) if name in splits and name != entry.label), "train")
        listing.splits.setdefault(split, []).append(entry)
        moved[split] += 1
    counts = " and ".join(
        f"{count:,} images in the {split} split" for split, count in moved.items() if split != "train"
    )
    listing.notes.append(f"{listing.folder}: their paths put {counts}")


def keep_named_splits(listing: Listing) -> None:
    """Like `keep_inner_splits`, for data whose file names all hold their split, as `train_1.bmp` and `testA_1.bmp`."""
    said = {}
    for entry in listing.splits["train"]:
        own = PLAIN_SPLITS.keys() & set(words(entry.path.rpartition("/")[2]))
        if len(own) != 1 or own & set(words(entry.label) if not listing.data.per_pixel else ()):
            return
        said[entry] = list(own)
    if any(PLAIN_SPLITS[own[0]] == "train" for own in said.values()):
        keep_inner_splits(listing, said.__getitem__)
