"""Two hosts on one machine: network namespaces, joined by a link that can be slowed or cut. Needs root and iproute2."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # they exist only inside the namespaces
ENVIRONMENT = {"UCX_TLS": "tcp,self"}  # else MPICH sees one machine and bypasses the link
# `tbf` cuts what exceeds its burst into Ethernet frames, on the ranks' own cores. That is a network card's work.
_WHOLE_PACKETS = "gso_max_size 60000"

# Stands in for ssh: skips the options, and runs the command in the namespace that has the address.
_ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case "$1" in {addresses[0]}) name={names[0]};; {addresses[1]}) name={names[1]};; *) exit 255;; esac
shift
exec ip netns exec "$name" sh -c "$*"
"""


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, str]
    enter: Path

    def inside(self, host: int) -> list[str]:
        """What to put before a command."""
        return ["ip", "netns", "exec", self.names[host]]

    def launcher_options(self, ranks_each: int = 1) -> list[str]:
        """For MPICH's mpiexec, which must itself run inside one of the hosts."""
        hosts = ",".join(f"{address}:{ranks_each}" for address in ADDRESSES)
        return ["-hosts", hosts, "-launcher", "ssh", "-launcher-exec", str(self.enter)]

    def limit(self, bits_per_s: float) -> None:
        for name in self.names:
            _run(f"tc -n {name} qdisc replace dev eth0 root tbf rate {bits_per_s:.0f}bit burst 64kb latency 50ms")

    def set_link(self, is_up: bool) -> None:
        _run(f"ip -n {self.names[1]} link set eth0 {'up' if is_up else 'down'}")

    def bytes_sent(self) -> int:
        return int(json.loads(_run(f"ip -n {self.names[0]} -s -j link show eth0"))[0]["stats64"]["tx"]["bytes"])


def why_not() -> str | None:
    if os.geteuid() != 0:
        return "network namespaces need root"
    return None if shutil.which("ip") and shutil.which("tc") else "needs Debian's iproute2"


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    first, second = names = (f"fusefleet-{(tag := uuid.uuid4().hex[:8])}-a", f"fusefleet-{tag}-b")
    with ExitStack() as held:
        for name in names:
            _run(f"ip netns add {name}")
            held.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add eth0 netns {first} type veth peer name eth0 netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"addr add {address}/24 dev eth0", "link set lo up", f"link set eth0 up {_WHOLE_PACKETS}"):
                _run(f"ip -n {name} {command}")
        while not all("state UP" in _run(f"ip -n {name} link show eth0") for name in names):
            time.sleep(0.02)  # the kernel takes up to a second, and UCX passes over a link that is not yet up
        enter = Path(held.enter_context(tempfile.TemporaryDirectory()), "enter")
        enter.write_text(_ENTER.format(addresses=ADDRESSES, names=names))
        enter.chmod(0o755)
        yield Hosts(names, enter)


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
