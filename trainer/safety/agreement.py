"""Before training, what ends one rank must end them all, or the others would wait for it."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fusefleet import comms, configs, kernels, trainer
from fusefleet.comms.fleet import Fleet
from fusefleet.configs.errors import InputError
from fusefleet.trainer.safety.stops import Stopped


class Refused(InputError):
    """Raised on every rank alike."""


@contextmanager
def all_or_none(fleet: Fleet) -> Iterator[None]:
    """Raises any rank's InputError or `Stopped` on all ranks, since a file can be missing on just one host."""
    mine: dict[str, str | None] = {"refused": None, "stopped": None}
    try:
        yield
    except InputError as error:
        mine["refused"] = str(error)
    except Stopped as stopped:
        mine["stopped"] = str(stopped)
    answers: list[Any] = [None]
    # A rank that left the block early may be matched with an `all_gather` inside it, so repeat until all are here.
    while not all(isinstance(answer, dict) and answer.keys() == mine.keys() for answer in answers):
        answers = fleet.all_gather(mine)
    for rank, answer in enumerate(answers):
        if answer["refused"] is not None:
            raise Refused(f"on rank {rank}: {answer['refused']}" if rank else answer["refused"])
    for answer in answers:
        if answer["stopped"] is not None:
            raise Stopped(answer["stopped"])


def refuse_unlike(fleet: Fleet, mine: str | None, advice: str) -> None:
    """Collective. Raises `Refused` if a rank's value differs from rank 0's. Ranks that give None are ignored."""
    first, *others = fleet.all_gather(mine)
    for rank, found in enumerate(others, start=1):
        if found not in (first, None):
            raise Refused(f"rank {rank} has {found}, but rank 0 has {first}; {advice}")


def refuse_unlike_programs(fleet: Fleet) -> None:
    if fleet.size > 1:
        refuse_unlike(fleet, _program(), "install the same fusefleet on all hosts")


@functools.cache
def _program() -> str:
    """The version and a digest of the source, since two checkouts can differ and yet have one version."""
    digest = hashlib.sha256()
    for package in (comms, configs, kernels, trainer):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"fusefleet {version('fusefleet')} (source {digest.hexdigest()[:12]})"
