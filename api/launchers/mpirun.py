"""A fleet that the coordinator starts with `mpiexec`: on its own host, or over ssh on hosts that share its disk."""

import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import psutil
from pydantic import model_validator

from fusefleet.api.children import TOKEN_VARIABLE, dying_with_this_thread
from fusefleet.api.fleets.exit_causes import ExitCause, find_exit_cause
from fusefleet.api.launchers.base import HostsLostError, LaunchedFleet, Site
from fusefleet.api.launchers.host_probe import HostProbe
from fusefleet.api.launchers.mpi import MpiLauncher
from fusefleet.api.launchers.processes import find_mpiexec_process, is_alive, kill_processes
from fusefleet.api.scheduling.capacity import Capacity, Cluster
from fusefleet.api.storage.record import Record
from fusefleet.configs.data_roots import ROOTS_VARIABLE
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import OneOrMore, Text, suggest
from fusefleet.configs.replies import Resource, State
from fusefleet.configs.sections.fleet import Host
from fusefleet.configs.spec import JobSpec
from fusefleet.system.text import decode_text
from fusefleet.system.topology import MEMORY_VARIABLE, MIN_SAMPLES_PER_RANK

SRUN = "srun"  # as `ssh`: the hosts are those of the Slurm allocation that we run in


class Mpirun(MpiLauncher):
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

    @property
    def runs_here(self) -> bool:
        return not self.hosts

    @property
    def host_names(self) -> tuple[str, ...]:
        return self.hosts

    def fleet(self, record: Record, site: Site) -> "MpirunFleet":
        return MpirunFleet(self, record, site)

    def capacity(self, spec: JobSpec, site: Site) -> Capacity | Cluster:
        if self.hosts:
            return self._cluster(spec, site)
        if spec.fleet.hosts not in (None, 1):
            name = spec.fleet.launcher
            raise InputError(f"fleet.hosts: `{name}` runs on the coordinator's host; pick a launcher that has others")
        return site.here

    def place(self, record: Record, spec: JobSpec, site: Site, launched: list[Record]) -> Record | Resource:
        if self.hosts:
            found = self.free_hosts(spec, site, {host for other in launched for host in other.hosts})
            return "hosts" if found is None else record.replace(hosts=found[0], ranks=found[1])
        if site.private and not record.job.sweep:
            return record.replace(cpus=tuple(site.here.topology.cpus))
        others = [other for other in launched if other.cpus]
        cpus = site.here.place(record.cores, {cpu for other in others for cpu in other.cpus})
        if cpus is None:
            return "cores"
        unreserved = site.here.memory - sum(other.memory for other in others)
        # Other programs use the machine too, and a fleet that is starting has yet to take its share.
        promised = sum(other.memory for other in others if other.job.state is State.STARTING)
        if (others or not site.private) and record.memory > min(
            unreserved, psutil.virtual_memory().available - promised
        ):
            return "memory"
        return record.replace(cpus=cpus)

    def free_hosts(self, spec: JobSpec, site: Site, busy: Collection[str]) -> tuple[tuple[str, ...], int] | None:
        """Whole hosts and the ranks for them, or None while too few are free."""
        cluster, lost = self._cluster(spec, site), site.lost_hosts()
        ranks, wanted, candidates = cluster.size(spec)[0], cluster.hosts, spec.fleet.named_hosts or self.hosts
        answering = [host for host in candidates if host not in lost]
        if len(answering) < wanted:
            least = spec.fleet.min_ranks or ranks
            ranks, wanted = min(ranks, math.ceil(ranks / wanted) * len(answering)), len(answering)
            if ranks < least:
                why = "; ".join(f"{host} ({lost[host]})" for host in candidates if host in lost)
                advice = "set `fleet.min_ranks` to go on with fewer" if ranks else "bring one back"
                raise HostsLostError(f"cannot reach {why}, which leaves room for {ranks} rank(s); {advice}, and resume")
        free = [host for host in answering if host not in busy]
        return (tuple(free[:wanted]), ranks) if len(free) >= wanted else None

    def _cluster(self, spec: JobSpec, site: Site) -> Cluster:
        fleet = spec.fleet
        for host in set(fleet.named_hosts) - set(self.hosts):
            raise InputError(f"fleet.hosts: `{fleet.launcher}` has no host `{host}`; {suggest(host, self.hosts)}")
        most = max(1, spec.train.batch_size // MIN_SAMPLES_PER_RANK) if fleet.ranks == "auto" else fleet.ranks
        if (hosts := fleet.host_count or min(most, len(self.hosts))) > len(self.hosts):
            raise InputError(f"fleet.hosts: `{fleet.launcher}` has {len(self.hosts)} host(s), not {hosts}")
        return Cluster(spec, hosts, self.cores or site.here.topology.usable_cores, self.memory)


class MpirunFleet(LaunchedFleet):
    def __init__(self, launcher: Mpirun, record: Record, site: Site) -> None:
        super().__init__(record, site)
        self._launcher, self._adopted = launcher, find_mpiexec_process(self.folder.out)
        self._child: subprocess.Popen[bytes] | None = None  # only an `mpiexec` that we started has an exit status
        self._probe: HostProbe | None = None

    def is_started(self) -> bool:
        return self.log.exists() or self.is_running()

    def is_ready(self, record: Record) -> bool | None:
        launcher = self._launcher
        if not set(record.cpus) <= set(self.site.here.topology.cpus):  # an earlier coordinator had other CPUs
            return False
        if launcher.ssh == SRUN:
            return True
        environment = launcher.fleet_environment(record, self.site)
        self._probe = self._probe or HostProbe(launcher.ssh, launcher.hosts, record.hosts, environment)
        if (silent := self._probe.silent()) is None:
            return None
        self.site.unreachable.update({host: (time.monotonic(), why[-200:]) for host, why in silent.items()})
        return not silent

    def start(self, record: Record, spec: JobSpec) -> None:
        die_with_us = dying_with_this_thread()

        def confine() -> None:  # runs between fork and exec, so it makes system calls and takes no lock
            if record.cpus and sys.platform == "linux":
                os.sched_setaffinity(0, record.cpus)
            if self.site.private:
                die_with_us()

        command = self._launcher.mpi_command(self.folder, record, self._host_options(record))
        with self.log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder.path if record.hosts else None,  # other hosts must have it too
                env=self._launcher.fleet_environment(record, self.site),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C and hang-up
                preexec_fn=confine,
            )

    def is_running(self) -> bool:
        return self._child.poll() is None if self._child else self._adopted is not None and is_alive(self._adopted)

    def kill(self) -> bool:
        if self._probe:
            self._probe.abandon()
        return kill_processes(self.folder.out) and not self.is_running()

    def exit_cause(self, record: Record) -> ExitCause:
        return find_exit_cause(self.log, self._child.poll() if self._child else None, record.oom_kills)

    def _host_options(self, record: Record) -> list[str]:
        hosts, ssh = record.hosts or ("localhost",), self._launcher.ssh if record.hosts else None
        each, extra = divmod(record.ranks, len(hosts))
        slots = ",".join(f"{host}:{each + (index < extra)}" for index, host in enumerate(hosts))
        if self._launcher.mpi == "mpich":
            if ssh and ssh != SRUN:
                return ["-launcher", "ssh", "-launcher-exec", shutil.which(ssh) or ssh, "-hosts", slots]
            # `fork`: inside an allocation, MPICH would otherwise send a local fleet's ranks to the other hosts.
            return ["-launcher", "slurm" if ssh else "fork", "-hosts", slots]
        options = [*(["--mca", "plm_rsh_agent", ssh] if ssh and ssh != SRUN else []), "--host", slots]
        ours = [name for name in os.environ if name.startswith(("FUSEFLEET_", "HF_HOME")) and name != TOKEN_VARIABLE]
        for name in sorted({*ours, *self._launcher.environment, ROOTS_VARIABLE, MEMORY_VARIABLE} if ssh else ()):
            options += ["-x", name]  # unlike MPICH, Open MPI sends no other variables to other hosts
        return options


def _read_hostfile(path: Any) -> dict[str, Any]:
    """`hosts` and, where it gives slots, `cores`. Lines are MPICH's `node:8`, Open MPI's `node slots=8`, or names."""
    if not (isinstance(path, str) and Path(path).is_absolute()):
        raise ValueError("`hostfile` should be an absolute path")
    try:
        text = decode_text(Path(path).read_bytes(), errors="replace")
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    lines = [line for raw in text.splitlines() if (line := raw.partition("#")[0].strip())]
    if not lines:
        raise ValueError(f"the hostfile {path} names no host")
    slots = [int(found[1]) for line in lines if (found := re.search(r"(?:^[^\s:]+:|\sslots\s*=\s*)(\d+)", line))]
    hosts = list(dict.fromkeys(re.split(r"[\s:]", line)[0] for line in lines))
    return {"hosts": hosts} | ({"cores": min(slots)} if slots else {})
