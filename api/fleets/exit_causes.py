"""Why a fleet died, when no rank lived to say."""

import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

OUTPUT_BYTES = 8000
VMSTAT = Path("/proc/vmstat")


@dataclass(frozen=True)
class ExitCause:
    code: str
    message: str
    rank: int | None = None
    signal: str | None = None
    repeats: bool = False  # a restart would fail in the same way
    excused: bool = False  # its restart does not count against `fleet.max_restarts`


def count_oom_kills() -> int | None:
    """How many processes the kernel has killed for memory, the machine's or a cgroup's, since it booted."""
    try:
        found = re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def find_exit_cause(launcher_log: Path, exit_status: int | None, oom_kills_before: int | None) -> ExitCause:
    """`exit_status` is the launcher's, which only the coordinator that started it has."""
    output = _tail(launcher_log)
    if killed := _killed_ranks(output):
        number = next(iter(killed.values()))
        # A rank that dies before MPI has started cannot be told from those that the launcher then kills.
        rank = next(iter(killed)) if len(killed) == 1 else None
        return _killed("a rank" if rank is None else f"rank {rank}", rank, number, oom_kills_before)
    if exit_status is not None and exit_status < 0:
        return _killed("the launcher", None, -exit_status, oom_kills_before)
    # A fleet that cannot start MPI, or cannot use its run folder, has only its standard error to say why.
    refusal = re.search(r"^error: (.*)", output, re.MULTILINE)
    if refusal and 2 in (exit_status, *map(os.WEXITSTATUS, _wait_statuses(output))):
        return ExitCause("invalid_input", refusal[1], repeats=True)
    status = "" if exit_status is None else f" with status {exit_status}"
    last_lines = "\n".join(output.splitlines()[-10:])
    said = f"; the launcher's last output:\n{last_lines}" if output else ""
    return ExitCause("fleet_lost", f"the fleet ended{status} before the job did, and gave no reason{said}")


def _wait_statuses(output: str) -> list[int]:
    """In order of rank, from `mpiexec -print-all-exitcodes`. It gives 0 for the ranks that it ended itself."""
    hosts = re.findall(r"\] ([\d,]+)", "".join(re.findall(r"Exit codes:((?:\s+\[\S+\] [\d,]+)+)", output)))
    return [int(status) for status in re.findall(r"\d+", ",".join(hosts))]


def _killed_ranks(output: str) -> dict[int, int]:
    """Each killed rank's signal. SIGKILL counts only if nothing else went wrong, as the launcher sends it too."""
    if found := re.search(r"process rank (\d+) with PID .*?exited on\s+signal (\d+)", output, re.DOTALL):  # Open MPI
        return {int(found[1]): int(found[2])}
    statuses = {rank: status for rank, status in enumerate(_wait_statuses(output)) if status}
    statuses = {rank: status for rank, status in statuses.items() if status != signal.SIGKILL} or statuses
    return {rank: os.WTERMSIG(status) for rank, status in statuses.items() if os.WIFSIGNALED(status)}


def _killed(who: str, rank: int | None, number: int, oom_kills_before: int | None) -> ExitCause:
    name = next((known.name for known in signal.Signals if known == number), f"SIG{number}")
    message, oom_kills = f"{who} was ended by {name} (signal {number})", count_oom_kills()
    if number != signal.SIGKILL:
        return ExitCause("killed", message, rank, name)
    if oom_kills is None or oom_kills_before is None:
        return ExitCause("killed", f"{message}, which is what the kernel sends when memory runs out", rank, name)
    if oom_kills > oom_kills_before:
        advice = "lower `train.batch_size` or `fleet.ranks`, or free some memory"
        return ExitCause("out_of_memory", f"{message}: the kernel ran out of memory; {advice}", rank, name)
    suspects = "somebody's `kill -9`, or a service that frees memory, such as systemd-oomd"
    return ExitCause("killed", f"{message}, and not by the kernel; suspect {suspects}", rank, name)


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
            return file.read().decode(errors="replace").strip()
    except FileNotFoundError:
        return ""
