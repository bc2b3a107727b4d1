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

from llmtop.engine.records.descriptions import Machine

CPUS = Path("/sys/devices/system/cpu")
# On Intel's hybrid processors, Linux 5.13 and later list the performance cores here, and the others in cpu_atom.
INTEL_PERFORMANCE_CPUS = Path("/sys/devices/cpu_core/cpus")
CGROUPS = Path("/sys/fs/cgroup")
# The keys of a control group's memory.stat that count anonymous and shared memory, with that of the groups below it.
HELD_IN_VERSION_1 = ("total_rss", "total_shmem")
HELD_IN_VERSION_2 = ("anon", "shmem")
# Pages that macOS can hand out without swapping: unused ones, cached files, and what programs let it discard.
MACOS_FREE_PAGES = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")


def read(path: Path) -> str:
    """Give the text of a file of the kernel's, or "" if this system lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def sysctl(name: str) -> str:
    """Give a setting of the macOS kernel, or "" on any other system."""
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
    """Give the number of cores that a process's control groups allow it, which is infinite without a quota."""
    quotas = [math.inf]
    for group in own_cgroups("cpu", pid):
        # Version 2 has the quota and its period in one file, and version 1 in two. No quota reads "max" or -1.
        words = read(group / "cpu.max").split() or [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def physical_cores(pid: int = 0) -> list[int]:
    """Give the lowest processor number of each physical core that a process may use."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(psutil.cpu_count(logical=False) or 1))
    first_of_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(pid)):
        siblings = read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        first_of_core.setdefault(siblings, cpu)
    return list(first_of_core.values())


def parse_cpu_list(text: str) -> set[int]:
    """Expand one of Linux's lists of processors, such as "0-3,8"."""
    cpus: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def apple_performance_cores() -> int:
    """Count the cores of every tier but Efficiency, or give 0 where macOS tells of no tiers.

    The tiers are in order of speed. An M1 has Performance and Efficiency, and an M5 Pro has Super and Performance.
    """
    cores = 0
    for level in range(int(sysctl("hw.nperflevels") or 0)):
        name = sysctl(f"hw.perflevel{level}.name")
        # A macOS that names no tier is older than any chip with two fast ones.
        if level == 0 or name not in ("Efficiency", ""):
            cores += int(sysctl(f"hw.perflevel{level}.physicalcpu") or 0)
    return cores


def performance_cores() -> list[int]:
    """Give this process's physical cores without Intel's and Apple's efficiency cores, unless it has no others.

    Threads wait for each other at every stage, so a slow core can hold up the rest. As in llama.cpp, all cores count on
    other Arm processors and on Windows.
    """
    cores = physical_cores()
    if apple_cores := apple_performance_cores():
        return cores[:apple_cores]  # macOS pins no thread, so only their number matters.
    intel_cpus = parse_cpu_list(read(INTEL_PERFORMANCE_CPUS))
    return [cpu for cpu in cores if cpu in intel_cpus] or cores


def fastest_cores(count: int) -> list[int]:
    """Choose the cores to pin some threads to. Efficiency cores come last."""
    fast = performance_cores()
    slow = [cpu for cpu in physical_cores() if cpu not in fast]
    return (fast + slow)[:count]


def within_quota(cores: int) -> int:
    """Lower a number of cores to what a container's quota pays for."""
    return max(1, int(min(cores, quota_cores())))


def usable_cores() -> int:
    """Count the physical cores of every kind that this process can keep busy."""
    return within_quota(len(physical_cores()))


def default_threads() -> int:
    """Give the number of threads that a model runs on unless the user chooses one."""
    return within_quota(len(performance_cores()))


def memory_limits() -> Iterator[tuple[Path, int]]:
    """Give each of this process's control groups that has a limit, with that limit in bytes."""
    for group in own_cgroups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            yield group, int(limit)


def memory_held(group: Path) -> int:
    """Give the bytes that a control group's processes hold and the system cannot drop, as it can cached files."""
    counts = dict(line.split()[:2] for line in read(group / "memory.stat").splitlines())
    return sum(int(counts.get(name, 0)) for name in (HELD_IN_VERSION_1 if "total_rss" in counts else HELD_IN_VERSION_2))


def sysctl_count(name: str) -> int:
    """Read a counter of the macOS kernel, or give 0. This runs during measurements, so it starts no process."""
    count = ctypes.c_uint64()  # A counter of 32 bits fills the low half.
    size = ctypes.c_size_t(ctypes.sizeof(count))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def free_memory() -> int:
    """Give the bytes that a model can take without making the system swap, or a container end a process."""
    available = int(psutil.virtual_memory().available)
    if platform.system() == "Darwin":
        # psutil leaves out cached files that were used lately, such as the very model that ran a moment ago.
        available = max(available, mmap.PAGESIZE * sum(map(sysctl_count, MACOS_FREE_PAGES)))
    rooms = [max(0, limit - memory_held(group)) for group, limit in memory_limits()]
    return min([available, *rooms])


def processor_name() -> str:
    lines = read(Path("/proc/cpuinfo")).splitlines()
    name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    name = name or sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()
    return " ".join(name.split())


def last_cache_bytes() -> int | None:
    """Give the size of the processor's last level of cache, summed over the separate caches of that level."""
    # Each processor lists every cache that it uses, so a cache is known by its level and by who shares it.
    sizes = {}
    for folder in CPUS.glob("cpu*/cache/index*"):
        sizes[read(folder / "level"), read(folder / "shared_cpu_list")] = read(folder / "size")  # such as "512K"
    last_level = max((level for level, _ in sizes), default="")
    total = 0
    for (level, _), size in sizes.items():
        if level == last_level and size.endswith("K"):
            total += int(size.removesuffix("K")) * 1024
    return total or int(sysctl("hw.l3cachesize") or sysctl("hw.perflevel0.l2cachesize") or 0) or None


@cache
def this_machine() -> Machine:
    """Describe the machine as this process may use it, within the limits of any container."""
    total = int(psutil.virtual_memory().total)
    cores = usable_cores()
    fast_cores = default_threads()
    return Machine(
        processor=processor_name(),
        system=f"{platform.system()} {platform.machine()}",
        cores=cores,
        performance_cores=fast_cores if fast_cores < cores else None,
        memory_bytes=min([total, *(limit for _, limit in memory_limits())]),
        cache_bytes=last_cache_bytes(),
    )
