"""Reads what the system knows about this process and its neighbours, between steps."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from engine.backends.interface import Memory
from engine.machine import free_memory
from engine.records.steps import Counters, SystemLoad

if sys.platform != "win32":
    import resource

SECONDS_BETWEEN_SURROUNDINGS = 0.5
SHORTEST_LOAD_SECONDS = 0.2  # the system counts load in ticks of 10 ms


def core_times() -> list[tuple[float, float]]:
    """Idle and total seconds of each core that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return [(core.idle + getattr(core, "iowait", 0), sum(core[:8])) for n, core in enumerate(cores) if n in allowed]


class ProcessMeter:
    def __init__(self, weight_files: list[Path]) -> None:
        self.process = psutil.Process()
        self.weight_files = {str(path.resolve()) for path in weight_files}
        self.totals = self.read_totals()
        self.read_clocks()
        self.peak_rss = 0
        self.resident: int | None = None

    def read_clocks(self) -> None:
        self.cores = core_times()
        self.own_seconds = time.process_time()
        self.looked_at = time.monotonic()

    def read_totals(self) -> tuple[int | None, ...]:
        if sys.platform == "win32":
            return self.process.memory_info().num_page_faults, None, None, time.process_time_ns()
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_minflt, usage.ru_majflt, usage.ru_nivcsw, time.process_time_ns()

    def counters(self, memory: Memory) -> Counters:
        before, self.totals = self.totals, self.read_totals()
        since = (None if now is None else now - (then or 0) for now, then in zip(self.totals, before, strict=True))
        rss = self.process.memory_info().rss
        self.peak_rss = max(self.peak_rss, rss)
        return Counters(rss, self.peak_rss, *memory, *since)

    def look_closely(self) -> None:
        """Walks the page tables, which takes milliseconds for each gigabyte."""
        if sys.platform == "linux":
            with suppress(OSError, psutil.Error, StopIteration):
                self.resident = sum(area.rss for area in self.process.memory_maps() if area.path in self.weight_files)
                # ru_maxrss would not do: it starts at the size of the parent that forked this process.
                status = Path("/proc/self/status").read_bytes().splitlines()
                self.peak_rss = next(int(line.split()[1]) << 10 for line in status if line.startswith(b"VmHWM"))

    def surroundings(self, *, now: bool) -> SystemLoad | None:
        seconds = time.monotonic() - self.looked_at
        if seconds < SECONDS_BETWEEN_SURROUNDINGS and not now:
            return None
        if seconds < SHORTEST_LOAD_SECONDS:
            return SystemLoad(free_memory(), self.resident)
        cores, own_seconds = self.cores, self.own_seconds
        self.read_clocks()
        load = [1 - (b[0] - a[0]) / max(b[1] - a[1], 1e-9) for a, b in zip(cores, self.cores, strict=False)]
        others = max(0.0, sum(load) - (self.own_seconds - own_seconds) / seconds)
        return SystemLoad(free_memory(), self.resident, [round(core, 2) for core in load], round(others, 2))
