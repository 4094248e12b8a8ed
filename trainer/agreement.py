"""Before training, what ends one rank must end them all, or the others would wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fusefleet.comms.fleet import Fleet
from fusefleet.configs.errors import InputError
from fusefleet.trainer.stops import Stopped


class Refused(InputError):
    """Raised on every rank alike."""


@contextmanager
def all_or_none(fleet: Fleet) -> Iterator[None]:
    """Bad input or a stop on any rank becomes one on all of them: a file can be missing on just one host."""
    mine: dict[str, str | None] = {"refused": None, "stopped": None}
    try:
        yield
    except InputError as error:
        mine["refused"] = str(error)
    except Stopped as stopped:
        mine["stopped"] = str(stopped)
    answers: list[Any] = [None]
    # A rank that has left the block early may first meet the others in a gathering that is part of it.
    while not all(isinstance(answer, dict) and answer.keys() == mine.keys() for answer in answers):
        answers = fleet.all_gather(mine)
    for rank, answer in enumerate(answers):
        if answer["refused"] is not None:
            raise Refused(f"on rank {rank}: {answer['refused']}" if rank else answer["refused"])
    for answer in answers:
        if answer["stopped"] is not None:
            raise Stopped(answer["stopped"])
