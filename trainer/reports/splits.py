"""The run folder's list of the samples in each split."""

import csv
import io
from pathlib import Path

import numpy as np

from fusefleet.configs.spreadsheets import as_text
from fusefleet.system.atomic import replacing
from fusefleet.trainer.data.dataset import JobData


def write_splits(path: Path, data: JobData) -> None:
    with replacing(path, durable=False) as file:
        writer = csv.writer(text := io.TextIOWrapper(file, "utf-8", newline=""))
        writer.writerow(("sample", "split"))
        for name, split in (("train", data.train), ("val", data.val)):
            if split:
                writer.writerows((as_text(sample), name) for sample in split.names(np.arange(len(split))))
        text.detach()
