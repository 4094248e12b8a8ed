"""The `fleet` section: how many ranks, who starts them, and how the coordinator treats them."""

from typing import Annotated, Literal

from pydantic import Field

from fusefleet.configs.fields import CountOrAuto, CountOrZero, Section


class FleetSpec(Section):
    launcher: Literal["mpirun", "external"] = "mpirun"
    ranks: CountOrAuto = "auto"
    threads: CountOrAuto = "auto"
    max_restarts: CountOrZero = 3  # after crashes, since the job was submitted or last resumed
    priority: Annotated[int, Field(strict=True, gt=-(2**31), lt=2**31)] = 0  # the highest leaves the queue first
