"""For the commands that run jobs to their end: the output folder, a coordinator of their own in it, and Ctrl-C."""

import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fusefleet.cli.jobs.connecting import open_client
from fusefleet.cli.terminal.progress import ProgressDisplay
from fusefleet.cli.terminal.signals import signals_call, waking_main_thread
from fusefleet.client import ApiError, Client
from fusefleet.configs.errors import InputError
from fusefleet.system.topology import read_topology

HOME = "coordinator"
MAX_RANKS = 16  # allowed on any machine, so that a spec written for a larger one still runs


@contextmanager
def client_for_run(out: Path, server: str | None, is_old: bool, keep: Callable[[], bool]) -> Iterator[Client]:
    """A client of `server`, or of a coordinator started in `out`. `is_old` says that `out` holds an earlier run."""
    with (
        waking_main_thread(),
        signals_call(abort),
        nullcontext() if is_old else output_folder(out, keep),
        own_coordinator(out, keep) if server is None else open_client(server) as client,
    ):
        yield client


@contextmanager
def output_folder(out: Path, keep: Callable[[], bool]) -> Iterator[None]:
    """Make `out`, and unless `keep()` is true at the end, put everything back as it was."""
    made = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    try:
        try:
            out.mkdir(parents=True, exist_ok=True)
            if any(out.iterdir()):
                advice = ", or go on with its job with --resume" if (out / HOME).exists() else ""
                raise InputError(f"{out} is not empty; give --out a new or empty folder{advice}")
        except OSError as error:
            raise InputError(f"cannot use {out} as the output folder: {error.strerror}") from None
        yield
    finally:
        for folder in [] if keep() else made:
            with suppress(OSError):  # another run has put something there meanwhile
                folder.rmdir()


@contextmanager
def own_coordinator(out: Path, keep: Callable[[], bool]) -> Iterator[Client]:
    from fusefleet.api.launchers.allocation import allocation_launchers
    from fusefleet.api.limits import Limits
    from fusefleet.api.server import serving
    from fusefleet.api.settings import Settings

    # These would log a fault when Ctrl-C ends a check.
    for name in ("uvicorn", "fusefleet.api.admission.subprocesses"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("fusefleet.api").setLevel(logging.ERROR)  # the display tells of crashes
    settings = Settings(
        home=out / HOME,
        token=secrets.token_hex(32),
        data_roots=(Path("/"),),  # its only client is this process, which can read those files anyway
        limits=Limits(max_ranks=max(MAX_RANKS, read_topology().usable_cores), check_seconds=1e9),
        launchers=allocation_launchers(os.environ),
        private=True,
    )
    try:
        settings.home.mkdir(mode=0o700, exist_ok=keep())  # of two commands that race for a folder, one fails
    except OSError as error:
        raise InputError(f"cannot make {settings.home}: {error.strerror}") from None
    try:
        with serving(settings) as url, Client(url, settings.token) as client:
            yield client
    finally:
        if not keep():
            shutil.rmtree(settings.home)


@contextmanager
def pausing_on_interrupt(pause: Callable[[], object], meter: ProgressDisplay) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. The first Ctrl-C then pauses, and a second stops waiting for the pause."""
    interrupted = asked = False

    def interrupt() -> None:
        nonlocal interrupted
        if asked:
            abort()
        interrupted = True

    def pause_if_interrupted() -> None:
        nonlocal asked
        if interrupted and not asked:
            asked = True
            with suppress(ApiError):  # it has just ended by itself
                pause()
            meter.say("Pausing. Press Ctrl-C again not to wait for a checkpoint.")

    with signals_call(interrupt):
        yield pause_if_interrupted


def abort() -> None:
    raise KeyboardInterrupt
