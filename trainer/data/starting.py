"""A first look at data that no spec describes yet, as `fusefleet train --data` takes."""

from contextlib import suppress
from pathlib import Path

from fusefleet.configs.errors import InputError
from fusefleet.configs.sections.data import DataSpec
from fusefleet.configs.tasks import TASKS as KINDS
from fusefleet.configs.tasks import WITH_MASKS, task_kind
from fusefleet.trainer.data.array_layout import find_arrays
from fusefleet.trainer.data.arrays import read_arrays
from fusefleet.trainer.data.files.layout import has_masks, tables_in
from fusefleet.trainer.data.files.manifest import MasksInTableError, TableOrFoldersError, label_columns, list_manifest
from fusefleet.trainer.data.files.opening import list_files
from fusefleet.trainer.data.files.tree import Tree
from fusefleet.trainer.data.names import split_named
from fusefleet.trainer.data.opening import holds_image_files
from fusefleet.trainer.data.source import quietly
from fusefleet.trainer.data.volumes.finding import holds_volumes
from fusefleet.trainer.data.volumes.tree import tree_for
from fusefleet.trainer.tasks import TASKS

_USUAL = task_kind(None).name


def find_data(path: Path) -> tuple[Path, str]:
    """What to give as `data.path`, and the task. Errors are ignored here, since checking the job reports them.

    For a folder that has no classes and no masks, the path is that of the one table or file of arrays in it.
    """
    with suppress(InputError):
        if not holds_image_files(path):
            return path, _task_of_arrays(path)
        if not path.is_dir():
            return path, _task_of_table(path)
        if has_masks(tree := tree_for(path, data := _plain(path))):
            return path, WITH_MASKS
        if len(found := _files_of_samples(tree)) == 1 and not _has_classes(path, data):
            return found[0]
    return path, _USUAL


def _plain(path: Path) -> DataSpec:
    data = DataSpec(path=str(path))
    return data.model_copy(update={"volumes": holds_volumes(path, data)})


def _has_classes(path: Path, data: DataSpec) -> bool:
    try:
        entries = list_files(path, data, quietly).splits.get("train", ())
    except InputError as error:
        return isinstance(error, TableOrFoldersError)
    return len({entry.label for entry in entries}) > 1


def _files_of_samples(tree: Tree) -> list[tuple[Path, str]]:
    found = []
    for table in tables_in(tree):
        with suppress(InputError):
            if split_named(Path(table).stem) in (None, "train"):
                found.append((tree.root / table, _task_of_table(tree.root / table)))
    arrays = [tree.root / name for name in tree.contents(".").others if name.lower().endswith((".npz", ".h5", ".hdf5"))]
    return found or [(file, _task_of_arrays(file)) for file in arrays[:2]]


def _task_of_table(path: Path) -> str:
    """Guesses the task. If a column can be read as classes, another task wins only if it claims that same column."""
    plain, refusal = _plain(path), None
    try:
        columns = list_manifest(path, plain, quietly).data.columns
    except MasksInTableError:
        return WITH_MASKS
    except InputError as error:
        columns, refusal = None, error
    for name in (name for name, kind in KINDS.items() if kind.has_targets):
        with suppress(InputError):
            data = plain.model_copy(update={"task": name, "columns": columns})
            if TASKS[name].claims_cells(*label_columns(path, data)):
                return name
    if refusal:
        raise refusal
    return _USUAL


def _task_of_arrays(path: Path) -> str:
    def labels(present: list[str]) -> list[str]:
        train = find_arrays(path, present, DataSpec(path=str(path)))[0].train
        return [train.labels] if train and train.labels in present else []

    arrays = read_arrays(path, labels).values()
    return next((name for name, task in TASKS.items() if any(map(task.claims_array, arrays))), _USUAL)
