"""Where a coordinator keeps things, and the lock that keeps a second one out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fusefleet.checkpoints.run_folder import RunFolder
from fusefleet.configs.errors import InputError


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def spec(self) -> Path:
        """The spec as the workers get it, with `auto` ranks and threads made numbers."""
        return self.path / "spec.yaml"

    @property
    def launcher_log(self) -> Path:
        return self.path / "launcher.log"

    @property
    def out(self) -> Path:
        return self.path / "run"

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.out)


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def database(self) -> Path:
        return self.path / "jobs.sqlite"

    def job(self, job_id: str) -> JobFolder:
        return JobFolder(self.path / "jobs" / job_id)


@contextmanager
def claim_home(path: Path) -> Iterator[Home]:
    """Make the folder if need be, and hold it. The kernel frees the lock however this process ends."""
    path = path.resolve()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(path / "lock", thread_local=False)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another coordinator is using the home {path}") from None
    except OSError as error:
        raise InputError(f"cannot use {path} as the coordinator's home: {error.strerror}") from error
    try:
        yield Home(path)
    finally:
        lock.release()
