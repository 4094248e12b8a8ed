"""What differs between the tasks: one file for each, and one row of `configs/tasks.py`."""

from importlib import import_module

from fusefleet.configs import tasks
from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.tasks.base import Task

TASKS: dict[str, Task] = {name: getattr(import_module(f"{__name__}.{name}"), name.title())() for name in tasks.TASKS}


def task_of(data: DataSpec) -> Task:
    return TASKS[data.kind.name]
