"""Which hosts answer over ssh. `mpiexec` would wait for a lost one for as long as ssh does."""

import socket
from collections import deque
from collections.abc import Mapping, Sequence

from fusefleet.api.launchers.background_command import BackgroundCommand

ANSWER_S = 30
AT_ONCE = 64  # each holds two open files


class HostProbe:
    """Probes the chosen hosts. If any of them is silent, it probes all of the launcher's hosts.

    If each launch found only one lost host, the first would be retried before the last had been probed.
    """

    def __init__(self, ssh: str, hosts: Sequence[str], chosen: Sequence[str], environment: Mapping[str, str]) -> None:
        self._ssh, self._environment = ssh, environment
        own = ("localhost", socket.gethostname())
        self._due = deque(host for host in chosen if host not in own)
        self._rest = [host for host in hosts if host not in (*chosen, *own)]
        self._asked: dict[str, BackgroundCommand] = {}
        self._silent: dict[str, str] = {}

    def silent(self) -> dict[str, str] | None:
        """The reason for each host that did not answer, or None while some probes are still running."""
        for host, probe in list(self._asked.items()):
            if result := probe.result():
                del self._asked[host]
                if not result.ok:
                    self._silent[host] = result.output
                    self._due.extend(self._rest)
                    self._rest = []
        while self._due and len(self._asked) < AT_ONCE:
            self._asked[self._due[0]] = BackgroundCommand(
                [self._ssh, "-x", self._due[0], "true"], self._environment, ANSWER_S
            )
            self._due.popleft()
        return None if self._asked else self._silent

    def abandon(self) -> None:
        for probe in self._asked.values():
            probe.abandon()
