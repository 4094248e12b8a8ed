"""Where a coordinator keeps things."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fusefleet.run_folder.folder import RunFolder


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def spec(self) -> Path:
        """The spec as the workers get it, with `auto` ranks and threads made numbers."""
        return self.path / "spec.yaml"

    @property
    def weights(self) -> Path:
        """The job's own link to starting weights from another job, which may prune them or be deleted."""
        return self.path / "start.h5"

    @property
    def exports(self) -> Path:
        return self.path / "exports"

    @property
    def pictures(self) -> Path:
        """Cached pictures of the job's samples. They are removed when the upload that they show is."""
        return self.path / "pictures"

    def launcher_log(self, launch: int) -> Path:
        """The file is created as the launcher starts, so its existence shows that the launch began."""
        return self.path / (f"launcher-{launch}.log" if launch else "launcher.log")

    @property
    def out(self) -> Path:
        return self.path / "run"

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.out)


@dataclass(frozen=True)
class Home:
    path: Path
    has_locks: bool = True  # whether its file system supports locks

    @property
    def database(self) -> Path:
        return self.path / "jobs.sqlite"

    @cached_property
    def datasets(self) -> Path:
        """With no link in it, like the paths in a job's spec."""
        return (self.path / "datasets").resolve()

    @property
    def scratch(self) -> Path:
        return self.path / ".scratch"

    @property
    def jobs(self) -> Path:
        return self.path / "jobs"

    def job(self, job_id: str) -> JobFolder:
        return JobFolder(self.jobs / job_id)

    def mark_deleted(self, job_id: str) -> Path:
        """Deletes a job by renaming its folder. If removing the files is cut short, the next coordinator finishes."""
        folder = self.job(job_id).path
        marked_deleted = folder.with_suffix(".deleted")
        with suppress(FileNotFoundError):  # it never started
            folder.rename(marked_deleted)
        return marked_deleted

    def marked_deleted(self) -> dict[str, Path]:
        return {folder.stem: folder for folder in self.jobs.glob("*.deleted")}

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free
