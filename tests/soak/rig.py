"""A coordinator that can be killed, on a disk that can be filled."""

import errno
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fusefleet.api.storage.home import Home
from fusefleet.client import Client
from tests.api.harness import TOKEN, end_processes_under, environment, started_command, until

DISK = "32m"


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK}", "soak", folder], check=True, capture_output=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def why_no_small_disk(folder: Path) -> str | None:
    try:
        with small_disk(folder):
            return None
    except (OSError, subprocess.CalledProcessError):
        return "it needs leave to mount a tmpfs, which root has"


class Rig:
    def __init__(self, folder: Path) -> None:
        self._folder, self._running, self._starts = folder, ExitStack(), 0
        self._ballast = folder / "disk" / "ballast"
        self.home, self.data = Home(folder / "disk" / "home"), folder / "data"

    def start_coordinator(self) -> None:
        self._starts += 1
        log = self._folder / f"coordinator-{self._starts}.log"
        flags = ("--home", self.home.path, "--port", 0, "--data-root", self.data, "--max-ranks", 2)
        with log.open("w") as output:
            env = environment(FUSEFLEET_TOKEN=TOKEN, FUSEFLEET_IMAGE_CACHE=str(self._folder / "images"))
            command = started_command("serve", *flags, stdout=output, env=env)
            self.coordinator = self._running.enter_context(command)
        until(lambda: "The token is in" in log.read_text() or self.coordinator.poll() is not None)
        assert self.coordinator.poll() is None, log.read_text()
        url = re.search(r"Listening on (\S+)", log.read_text())[1]
        self.client = self._running.enter_context(Client(url, TOKEN))

    def kill_coordinator(self) -> None:
        self._running.close()

    def fill_disk(self) -> None:
        assert self._ballast.parent.is_mount(), "only the rig's own disk may be filled"
        with self._ballast.open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def free_disk(self) -> None:
        self._ballast.unlink()

    def logs(self) -> str:
        return "".join((self._folder / f"coordinator-{n + 1}.log").read_text() for n in range(self._starts))


@contextmanager
def open_rig(folder: Path, *, with_small_disk: bool) -> Iterator[Rig]:
    for name in ("data", "disk"):
        (folder / name).mkdir()
    with ExitStack() as stack:
        if with_small_disk:
            stack.enter_context(small_disk(folder / "disk"))
        rig = Rig(folder)
        stack.callback(end_processes_under, rig.home.path)
        stack.callback(rig.kill_coordinator)
        rig.start_coordinator()
        try:
            yield rig
        except Exception as error:
            error.add_note(f"The coordinators said:\n{rig.logs()[-4000:]}")
            raise
