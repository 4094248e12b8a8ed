"""How many threads the operators may keep busy."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path


def affinity() -> frozenset[int]:
    """The calling thread's."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def thread_count(mask: Collection[int], root: Path = Path("/")) -> int:
    """One for each physical core in `mask`, within the cgroup's quota."""
    folder = root / "sys/devices/system/cpu"
    cores = {" ".join(_words(folder / f"cpu{cpu}/topology/thread_siblings_list")) or str(cpu) for cpu in mask}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, of this process's cgroup and of those above it."""
    for membership in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2, or version 1
            group = Path(path.lstrip("/"))
            for above in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controllers / above
                match _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
                    case [quota, period] if quota.isdigit():
                        yield int(quota) // int(period)


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _text(path).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # containers hide parts of /sys
        return ""
