"""What differs between the tasks: one file for each, and one row of `configs/tasks.py`."""

from fusefleet.configs.sections.data import DataSpec
from fusefleet.trainer.tasks.base import Task
from fusefleet.trainer.tasks.classification import Classification
from fusefleet.trainer.tasks.multilabel import Multilabel
from fusefleet.trainer.tasks.regression import Regression
from fusefleet.trainer.tasks.segmentation import Segmentation

TASKS = {task.name: task for task in (Classification(), Multilabel(), Regression(), Segmentation())}


def task_of(data: DataSpec) -> Task:
    return TASKS[data.kind.name]
