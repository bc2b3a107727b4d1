"""Reads how the system schedules another process's threads. On Linux, any user may read these files."""

import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from llmtop.engine.machine.facts import own_cgroups, physical_cores, quota_cores, read
from llmtop.engine.meters.process import status_number
from llmtop.engine.records.readings import Scheduling

HAS_PROC = sys.platform == "linux"
BUSY_SHARE = 0.25  # of the time between two samples
SECONDS_BETWEEN_LIMITS = 5.0  # The affinity mask and the quota seldom change.
SCHEDSTAT_BYTES = 100  # The file holds three numbers.
RESTING_SHARE = 0.03  # of a core
SHORTEST_REST_NS = 500_000_000
SECONDS_BETWEEN_PLACEMENTS = 30.0
NODES = Path("/sys/devices/system/node")
STAT_PROCESSOR = 36  # the place in a thread's `stat`, counted from the field after the program's name
PAGES_ON_NODE = re.compile(rb" N(\d+)=(\d+)")
PAGE_SIZE = re.compile(rb" kernelpagesize_kB=(\d+)")


def nodes_of_processors(nodes: Path = NODES) -> dict[int, int]:
    """Give each logical processor's node."""
    links = nodes.glob("node[0-9]*/cpu[0-9]*")
    return {int(link.name.removeprefix("cpu")): int(link.parent.name.removeprefix("node")) for link in links}


def kilobytes_by_node(numa_maps: bytes) -> Counter[int]:
    """Sum lines such as `7f3a00000000 default file=/m.gguf mapped=30 N0=10 N1=20 kernelpagesize_kB=4`."""
    kilobytes: Counter[int] = Counter()
    for line in numa_maps.splitlines():
        if page_size := PAGE_SIZE.search(line):
            for node, pages in PAGES_ON_NODE.findall(line):
                kilobytes[int(node)] += int(pages) * int(page_size[1])
    return kilobytes


def remote_page_share(process: Path, run_ns: Mapping[str, int], node_of: Mapping[int, int]) -> float | None:
    """Give the share of the pages that would have to move for each node to hold as much as it computes.

    `process` is a folder in /proc, and `run_ns` weighs its threads by their ids. Reading `numa_maps` holds the
    process's mmap lock, so this is only for a process at rest. Another user's gives None.
    """
    work: Counter[int] = Counter()
    for thread, ns in run_ns.items():
        with suppress(OSError, KeyError):
            fields = (process / "task" / thread / "stat").read_bytes().rpartition(b")")[2].split()
            work[node_of[int(fields[STAT_PROCESSOR])]] += ns
    try:
        pages = kilobytes_by_node((process / "numa_maps").read_bytes())
    except OSError:
        return None
    if not work.total() or not pages.total():
        return None
    return sum(max(0.0, size / pages.total() - work[node] / work.total()) for node, size in pages.items())


class ThreadTimes(NamedTuple):
    """The first two fields of a thread's `schedstat`."""

    run_ns: int
    wait_ns: int


def thread_times_without_proc(pid: int) -> dict[str, ThreadTimes]:
    """Take each thread's time on a core from psutil, which knows no waits. macOS tells this only to root."""
    try:
        threads = psutil.Process(pid).threads()
    except psutil.Error as error:
        raise OSError(f"The threads of process {pid} cannot be read") from error
    return {str(each.id): ThreadTimes(round((each.user_time + each.system_time) * 1e9), 0) for each in threads}


def count_busy_without_waits(grown: Sequence[ThreadTimes], since_ns: int) -> int:
    """Count the threads that ran a good part of what the busiest did. Many on few cores each get little of the time."""
    run_ns = [times.run_ns for times in grown]
    if not any(run_ns) or sum(run_ns) < BUSY_SHARE * since_ns:
        return 0
    return len([ns for ns in run_ns if ns >= BUSY_SHARE * max(run_ns)])


def allowed_cores(pid: int) -> int:
    """Count the physical cores that a process may use. Of a mask on Windows, only the number of processors is known."""
    cores = len(physical_cores(pid))
    if sys.platform == "win32":
        with suppress(psutil.Error):
            return min(cores, len(psutil.Process(pid).cpu_affinity()))
    return cores


def thread_times(pid: int) -> dict[str, ThreadTimes]:
    """Read each thread's times since it began, by its id."""
    if not HAS_PROC:
        return thread_times_without_proc(pid)
    times = {}
    for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 (pathlib would take three times as long)
        with suppress(OSError), open(f"/proc/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:  # noqa: PTH123
            run_ns, wait_ns, _ = file.read(SCHEDSTAT_BYTES).split()
            times[thread] = ThreadTimes(int(run_ns), int(wait_ns))
    return times


def throttled_ns(pid: int) -> int:
    """Give the longest time for which one of a process's control groups has been held back."""
    longest = 0
    for group in own_cgroups("cpu", pid):
        counts = dict(line.split() for line in read(group / "cpu.stat").splitlines())
        v1_ns = int(counts.get("throttled_time", 0))
        v2_ns = int(counts.get("throttled_usec", 0)) * 1000
        longest = max(longest, v1_ns, v2_ns)
    return longest


class SchedulingMeter:
    """Samples one process. Once that has ended, sampling raises an OSError."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.threads = thread_times(pid)
        self.sampled_at = time.perf_counter_ns()
        self.read_limits()
        self.throttled_ns = throttled_ns(pid)
        self.node_of = nodes_of_processors()
        self.remote_page_share: float | None = None
        self.placement_read_at = -math.inf
        self.placement_is_known = False  # It is not, once the process has worked again.

    def read_limits(self) -> None:
        """Read the cores that the affinity mask and a container's quota allow the process."""
        self.allowed_cores = allowed_cores(self.pid)
        quota = quota_cores(self.pid)
        self.quota_cores = None if math.isinf(quota) else quota
        self.limits_read_at = time.monotonic()

    def follow_placement(self, run_ns: int, since_ns: int) -> None:
        """Read where the pages lie, if there are several NUMA nodes and the process rests."""
        if len(set(self.node_of.values())) < 2 or since_ns < SHORTEST_REST_NS:
            return
        if run_ns > RESTING_SHARE * since_ns:
            self.placement_is_known = False
        elif not self.placement_is_known and time.monotonic() > self.placement_read_at + SECONDS_BETWEEN_PLACEMENTS:
            weights = {thread: times.run_ns for thread, times in self.threads.items()}
            self.remote_page_share = remote_page_share(Path(f"/proc/{self.pid}"), weights, self.node_of)
            self.placement_read_at = time.monotonic()
            self.placement_is_known = True

    def sample(self) -> Scheduling:
        """Give what happened since the sample before."""
        if time.monotonic() > self.limits_read_at + SECONDS_BETWEEN_LIMITS:
            self.read_limits()
        before = self.threads
        began_at = self.sampled_at
        self.threads = thread_times(self.pid)
        self.sampled_at = time.perf_counter_ns()
        grown = []
        for thread, now in self.threads.items():
            then = before.get(thread, ThreadTimes(0, 0))
            grown.append(ThreadTimes(max(0, now.run_ns - then.run_ns), max(0, now.wait_ns - then.wait_ns)))
        if not HAS_PROC:  # The time on a core is left out, since without the waits it would say that there were none.
            busy_threads = count_busy_without_waits(grown, self.sampled_at - began_at)
            return Scheduling(busy_threads=busy_threads, allowed_cores=self.allowed_cores)
        least_ns = BUSY_SHARE * (self.sampled_at - began_at)
        throttled_before = self.throttled_ns
        if self.quota_cores is not None:
            self.throttled_ns = throttled_ns(self.pid)
        swap_kilobytes = status_number(Path(f"/proc/{self.pid}/status"), b"VmSwap")
        run_ns = sum(times.run_ns for times in grown)
        self.follow_placement(run_ns, self.sampled_at - began_at)
        return Scheduling(
            busy_threads=len([times for times in grown if times.run_ns + times.wait_ns >= least_ns]),
            run_ns=run_ns,
            wait_ns=sum(times.wait_ns for times in grown),
            throttled_ns=max(0, self.throttled_ns - throttled_before),
            allowed_cores=self.allowed_cores,
            quota_cores=self.quota_cores,
            swap_bytes=None if swap_kilobytes is None else swap_kilobytes << 10,
            remote_page_share=self.remote_page_share,
        )
