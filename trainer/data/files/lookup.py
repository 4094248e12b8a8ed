"""From a table's cell to a file: `7`, `train/7` and `train/7.png` may all name train/7.png."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from fusefleet.configs.data_roots import require_inside_roots
from fusefleet.configs.errors import InputError, some
from fusefleet.trainer.data.files.tree import ALL_SUFFIXES, Tree, join, name_of, without_ending
from fusefleet.trainer.data.names import class_name, role_named, splits_among

_MAX_FOLDERS = 20_000  # a table may lie in a folder that holds much else


class Lookup:
    """Looks in `folder`, and if the file is not there, at any depth below it. Paths start from the table's folder."""

    def __init__(self, tree: Tree, folder: str = ".", *, is_mask: bool = False, is_literal: bool = False) -> None:
        """`folder` may be a pattern, whose stars then match the cells. The tree must be lenient."""
        self.tree, self._pattern = tree, folder if "*" in folder else None
        self._folder = os.path.dirname(folder.partition("*")[0]) or "." if self._pattern else folder
        self._is_mask, self._is_literal = is_mask, is_literal
        self._chosen: set[tuple[str, str]] = set()  # (folder, split): rows of that split took their files from there
        self._passed_over: set[tuple[str, str]] = set()

    def find(self, cell: str, where: str, split: str = "train", label: str = "") -> str:
        """The file that a cell names, or the path as written if none fits. The row's split or label breaks ties."""
        path = join(self._folder, given := _as_path(cell))
        require_inside_roots(file := self._in_full(path), f"{where}: {given[:200]}")
        if self._is_literal or self._is_there(file) or not (found := self._search(given)):
            return path
        if len(found) == 1:
            return found[0]
        stem, every = name_of(without_ending(path)), found
        splits = splits_among({name for one in found for name in one.split("/")[:-1]})

        def fit(one: str) -> tuple[bool, ...]:
            names = one.split("/")[:-1]
            own = {splits[name] for name in names if name in splits}
            is_mask = any(role_named(name) == "labels" for name in names)
            return is_mask == self._is_mask, split in own, not own, label in names, name_of(without_ending(one)) == stem

        if len(found := [one for one in found if fit(one) == max(map(fit, found))]) > 1:
            raise InputError(
                f"{where}: `{cell[:80]}` may be {some(found)}; write its whole name, or choose a folder with "
                f"`data.{'masks' if self._is_mask else 'images'}: {os.path.dirname(found[0]) or '.'}`"
            )
        self._chosen.add((os.path.dirname(found[0]), split))
        self._passed_over.update((os.path.dirname(one), split) for one in every)
        return found[0]

    def is_false_match(self, path: str, split: str) -> bool:
        """Whether `path` is in a folder that other rows rejected, as when test/7.png matches a missing train/7.png.

        Call it only after `find` has seen all rows.
        """
        if not self._passed_over:
            return False
        return (place := (os.path.dirname(path), split)) in self._passed_over and place not in self._chosen

    def candidates(self, cell: str) -> list[str]:
        """The files that a cell may name. It never reveals whether a file outside the data roots exists."""
        path = join(self._folder, given := _as_path(cell))
        try:
            require_inside_roots(file := self._in_full(path), "")
        except (InputError, ValueError):
            return []
        return [path] if self._is_there(file) else self._search(given)

    def _is_there(self, file: str) -> bool:
        return not self._pattern and os.path.isfile(file)

    def _in_full(self, path: str) -> str:
        return path if path.startswith("/") else f"{self.tree.root}/{path}"

    def _search(self, given: str) -> list[str]:
        folder = class_name(given[: given.rfind("/") + 1])
        ending = given[len(without_ending(given)) :].lower()
        name = class_name(name_of(without_ending(given)))
        name = name if name in self._by_name else re.sub(r"^(\d+)\.0+$", r"\1", name)  # pandas writes 7 as 7.0
        found = self._by_name.get(name, []) + self._by_number.get(name, [])  # a spreadsheet drops leading zeros
        in_folder = [one for one in found if f"/{class_name(one[: one.rfind('/') + 1])}".endswith(f"/{folder}")]
        if self._is_mask and (self._pattern or self._folder != "."):  # the cell may be its image's name
            return in_folder or found
        return [one for one in in_folder if one.lower().endswith(ending)]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path, parts in self.tree.matches(self._pattern).items() if self._pattern else ():
            for name in {name_of("/".join(parts)), class_name(name_of(without_ending(path)))}:
                paths[name].append(path)
        for folder in () if self._pattern else islice(self._folders(), _MAX_FOLDERS):
            for path in self.tree.contents(folder).images:
                paths[class_name(name_of(without_ending(path)))].append(path)
        return paths

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = defaultdict(list)
        for name, found in self._by_name.items():
            if name.isdecimal() and name != str(int(name)):
                paths[str(int(name))] += found
        return paths

    def _folders(self) -> Iterator[str]:
        """All folders, breadth first."""
        folders = [self._folder]
        for folder in folders:
            yield folder
            folders += self.tree.contents(folder).folders


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(ALL_SUFFIXES)


def _as_path(cell: str) -> str:
    return os.fsdecode(cell.replace("\\", "/").removeprefix("./").encode())  # names are UTF-8, whatever the locale
