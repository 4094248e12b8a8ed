"""Launchers as the operator describes them. A job only picks one by name."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from fusefleet.configs.fields import Count, OneOrMore, Positive, Section, Text, expect
from fusefleet.configs.sections.fleet import Host, Minutes


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"`{name}` cannot be the name of an environment variable")
    return name


def _read_hostfile(path: Any) -> dict[str, Any]:
    """`hosts` and, where it gives slots, `cores`. Lines are MPICH's `node:8`, Open MPI's `node slots=8`, or names."""
    if not (isinstance(path, str) and Path(path).is_absolute()):
        raise ValueError("`hostfile` should be an absolute path")
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    lines = [line for raw in text.splitlines() if (line := raw.partition("#")[0].strip())]
    if not lines:
        raise ValueError(f"the hostfile {path} names no host")
    slots = [int(found[1]) for line in lines if (found := re.search(r"(?:^[^\s:]+:|\sslots\s*=\s*)(\d+)", line))]
    hosts = list(dict.fromkeys(re.split(r"[\s:]", line)[0] for line in lines))
    return {"hosts": hosts} | ({"cores": min(slots)} if slots else {})


Bytes = Annotated[ByteSize, Field(ge=1 << 20), expect("a size from 1MiB, such as `64GiB`")]
SRUN = "srun"  # as `ssh`: the hosts are those of the Slurm allocation that we run in


class _Launcher(Section):
    mpi: Literal["mpich", "openmpi"] = "mpich"
    mpiexec: Text | None = None  # None: the wheel's for MPICH, and the site's for Open MPI
    environment: dict[Annotated[str, AfterValidator(_variable)], Text] = Field(default_factory=dict)
    cores: Count | None = None  # of each host; None: as many as the coordinator's has
    memory: Bytes | None = None  # of each host; None: jobs are not held to any


class Mpirun(_Launcher):
    kind: Literal["mpirun"] = "mpirun"
    hosts: Annotated[tuple[Host, ...], OneOrMore] = ()  # none: the coordinator's own
    hostfile: Text | None = None  # in place of `hosts`
    ssh: Text = "ssh"

    @model_validator(mode="before")
    @classmethod
    def _with_hostfile(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("hostfile") is None:
            return given
        if "hosts" in given:
            raise ValueError("give `hosts` or `hostfile`, not both")
        return _read_hostfile(given["hostfile"]) | given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("`hosts` may name each host only once")
        if not self.hosts and (self.cores or self.memory):
            raise ValueError("`cores` and `memory` go with `hosts`; the coordinator's own host has `limits`")
        return self


class Slurm(_Launcher):
    kind: Literal["slurm"] = "slurm"
    partition: Text | None = None
    account: Text | None = None
    time_limit: Minutes | None = None  # for jobs that give none; None: the partition's
    warning_seconds: Count = 180  # before the limit, to finish a step and save a checkpoint
    options: Annotated[tuple[Text, ...], OneOrMore] = ()  # more of sbatch's
    poll_seconds: Positive = 10.0


Launcher = Annotated[Mpirun | Slurm, Field(discriminator="kind")]
BUILT_IN: dict[str, Launcher] = {"mpirun": Mpirun(), "slurm": Slurm()}


def is_local(launcher: Launcher) -> bool:
    return isinstance(launcher, Mpirun) and not launcher.hosts
