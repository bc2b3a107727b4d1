"""Facts about this computer. What a system does not tell is None."""

import ctypes
import math
import mmap
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from engine.records.descriptions import Machine

CPUS = Path("/sys/devices/system/cpu")
CGROUPS = Path("/sys/fs/cgroup")
# Pages that macOS can hand out without swapping: unused ones, cached files, and what programs let it discard.
MACOS_FREE_PAGES = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


def own_cgroups(controller: str, pid: int = 0) -> Iterator[Path]:
    """Give a process's control group and those above it, in version 1 or 2. The pid 0 means this process."""
    for line in read(Path(f"/proc/{pid or 'self'}/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (group, *group.parents))


def quota_cores(pid: int = 0) -> float:
    quotas = [math.inf]
    for group in own_cgroups("cpu", pid):
        words = read(group / "cpu.max").split() or [read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def physical_cores(pid: int = 0) -> list[int]:
    """One processor number for each physical core that a process may use."""
    if not hasattr(os, "sched_getaffinity"):
        performance = sysctl("hw.perflevel0.physicalcpu")
        return list(range(int(performance or psutil.cpu_count(logical=False) or 1)))
    allowed = sorted(os.sched_getaffinity(pid), reverse=True)
    return sorted({read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu: cpu for cpu in allowed}.values())


def usable_cores() -> int:
    return max(1, int(min(len(physical_cores()), quota_cores())))


def memory_limit() -> int | None:
    limits = (read(group / name) for group in own_cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def sysctl_count(name: str) -> int:
    """Read a counter of the macOS kernel, or give 0. This runs during measurements, so it starts no process."""
    count = ctypes.c_uint64()  # A counter of 32 bits fills the low half.
    size = ctypes.c_size_t(ctypes.sizeof(count))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def free_memory() -> int:
    """Give the bytes that a model can take without making the system swap."""
    available = int(psutil.virtual_memory().available)
    if platform.system() == "Darwin":
        # psutil leaves out cached files that were used lately, such as the very model that ran a moment ago.
        available = max(available, mmap.PAGESIZE * sum(map(sysctl_count, MACOS_FREE_PAGES)))
    return min(available, memory_limit() or available)


def processor_name() -> str:
    lines = read(Path("/proc/cpuinfo")).splitlines()
    name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return " ".join((name or sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()).split())


def last_cache_bytes() -> int | None:
    """Summed over the separate caches of the last level."""
    caches = {
        (read(f / "level"), read(f / "shared_cpu_list")): read(f / "size") for f in CPUS.glob("cpu*/cache/index*")
    }
    last = max((level for level, _ in caches), default="")
    sizes = [int(size[:-1]) << 10 for (level, _), size in caches.items() if level == last and size.endswith("K")]
    return sum(sizes) or int(sysctl("hw.l3cachesize") or sysctl("hw.perflevel0.l2cachesize") or 0) or None


@cache
def this_machine() -> Machine:
    total = int(psutil.virtual_memory().total)
    return Machine(
        processor=processor_name(),
        system=f"{platform.system()} {platform.machine()}",
        cores=usable_cores(),
        memory_bytes=min(total, memory_limit() or total),
        cache_bytes=last_cache_bytes(),
    )
