"""Find how much host memory and how many cores this process may use. Does not import torch."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_HOST_RESERVE = 2_000_000_000  # for loading, and for the rest of the machine


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for group in _control_groups():
        with suppress(OSError, ValueError, KeyError):  # this cgroup has no memory limit
            limit = int((group / "memory.max").read_text())
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, limit - int(usage["anon"]))
    return free


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def pinnable_bytes() -> int:
    """Return how much host memory a GPU's weights may take. Pinned memory cannot be swapped out."""
    free = free_host_bytes() - _HOST_RESERVE
    if is_wsl():  # Windows lets a GPU share about half of the memory
        free = min(free, psutil.virtual_memory().total // 2)
    return max(0, free)


def usable_cores() -> int:
    """Count the physical cores in our CPU affinity, capped at the whole cores of any cgroup quota.

    Hyperthreads share one core's arithmetic units, and a thread that exceeds the quota gets all the
    others throttled.
    """
    try:
        siblings = (f"cpu{n}/topology/thread_siblings_list" for n in os.sched_getaffinity(0))
        cores = len({(_CPUS / name).read_text() for name in siblings})
    except AttributeError:  # macOS has no affinity
        cores = psutil.cpu_count(logical=False) or 1
    except OSError:  # a sandbox may hide the topology
        cores = len(os.sched_getaffinity(0))
    quota_files = [[group / "cpu.max"] for group in _control_groups()]
    quota_files.append([_CGROUP / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")])
    for files in quota_files:  # the last entry is for cgroup v1
        with suppress(OSError, ValueError):  # this cgroup has no CPU quota
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def _control_groups() -> list[Path]:
    """Return our cgroup and its ancestors, since a container's limit may be on any of them."""
    own_group = Path()
    with suppress(OSError):
        own_group = Path(_OWN_CGROUP.read_text().rpartition("0::/")[2].partition("\n")[0])
    return [_CGROUP / group for group in (own_group, *own_group.parents)]
