"""The `fleet` section: how many ranks, who starts them, and how the coordinator treats them."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fusefleet.configs.fields import Count, CountOrAuto, CountOrZero, Section, expect

_NAME = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$")  # no leading `-`, which would read as an option
_CLOCK = r"^(?:(\d{1,4})-)?(\d{1,5}):(\d\d):(\d\d)$"


def _minutes(value: Any) -> Any:
    if isinstance(value, str) and (found := re.fullmatch(_CLOCK, value, re.ASCII)):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return (24 * days + hours) * 60 + minutes + -(-seconds // 60)
    return value


Host = Annotated[str, _NAME, expect("a host's name or IPv4 address")]
LauncherName = Annotated[str, _NAME, expect("a launcher's name")]
Minutes = Annotated[
    Count,
    BeforeValidator(_minutes, json_schema_input_type=Count | Annotated[str, Field(pattern=_CLOCK)]),
    expect("a number of minutes, or [DAYS-]HOURS:MM:SS"),
]
Hosts = Annotated[
    Count | Annotated[tuple[Host, ...], Field(min_length=1)], expect("a number of hosts, or a list of their names")
]


class FleetSpec(Section):
    launcher: LauncherName = "mpirun"  # the coordinator checks that it exists
    ranks: CountOrAuto = "auto"
    threads: CountOrAuto = "auto"
    hosts: Hosts | None = None
    min_ranks: Count | None = None  # after hosts are lost
    time_limit: Minutes | None = None  # of each Slurm job
    max_restarts: CountOrZero = 3  # after crashes, since the job was submitted or last resumed
    priority: Annotated[int, Field(strict=True, gt=-(2**31), lt=2**31)] = 0  # the highest leaves the queue first

    @property
    def named_hosts(self) -> tuple[str, ...]:
        return self.hosts if isinstance(self.hosts, tuple) else ()

    @property
    def host_count(self) -> int | None:
        return len(self.hosts) if isinstance(self.hosts, tuple) else self.hosts

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.hosts, tuple) and len(set(self.hosts)) < len(self.hosts):
            raise ValueError("`hosts` may name each host only once")
        if self.min_ranks is not None and self.ranks != "auto" and self.min_ranks > self.ranks:
            raise ValueError("`min_ranks` may be at most `ranks`")
        return self
