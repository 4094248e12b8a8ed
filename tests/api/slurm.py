"""A real Slurm on loopback: two plain nodes, and one with two hardware threads to a core."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.api.harness import until

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=32
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=32
NodeName=smt NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[3]} CoresPerSocket=8 ThreadsPerCore=2 RealMemory=9000
PartitionName=main Nodes=one,two Default=YES State=UP
PartitionName=closed Nodes=one,two State=DOWN
PartitionName=smt Nodes=smt State=UP
"""


def why_no_slurm() -> str | None:
    if os.geteuid() != 0:
        return "starting Slurm needs root"
    return None if shutil.which("slurmctld") and shutil.which("munged") else "needs Debian's slurm-wlm and munge"


def slurm_command(environment: dict[str, str], *command: str) -> str:
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60).stdout


@contextmanager
def slurm() -> Iterator[dict[str, str]]:
    """Yields the variables that lead Slurm's commands to it."""
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="fusefleet-slurm-")))
        folder.chmod(0o755)  # munge insists that its socket be within everybody's reach
        with ExitStack() as sockets:
            ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports))
        environment, log = {"SLURM_CONF": str(folder / "slurm.conf")}, held.enter_context((folder / "log").open("w"))

        def start(*command: str) -> None:
            daemon = held.enter_context(subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log))
            held.callback(daemon.kill)

        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], check=True)
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{flag}={folder}/munge.{ending}" for flag, ending in files.items()))
        until((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        for node in ("one", "two", "smt"):
            (folder / f"spool-{node}").mkdir()
            start("slurmd", "-D", "-N", node)
        until(
            lambda: slurm_command(environment, "sinfo", "-h", "-p", "main", "--format=%D %T").split() == ["2", "idle"]
        )
        held.callback(until, lambda: not slurm_command(environment, "squeue", "--noheader"))
        held.callback(slurm_command, environment, "scancel", "--user=root")
        yield environment
