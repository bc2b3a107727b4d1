"""Reads how busy the machine's cores are, and how much of that is other processes' work."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from llmtop.engine.machine.facts import free_memory
from llmtop.engine.records.readings import SystemLoad

SECONDS_BETWEEN_SAMPLES = 0.5
SHORTEST_LOAD_SECONDS = 0.2  # the system counts load in ticks of 10 ms
TIMES_WITHOUT_GUESTS = 8  # Linux's last two times, those of virtual machines, are part of its first two


class CoreTime(NamedTuple):
    """Seconds of one logical core since the machine started."""

    idle: float
    total: float

    def load_since(self, before: "CoreTime") -> float:
        """Give the share of the time since an earlier reading in which the core worked."""
        return 1 - (self.idle - before.idle) / max(self.total - before.total, 1e-9)


def core_times(pid: int) -> list[CoreTime]:
    """Read the times of each core that a process may use. The pid 0 means this process."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return [
        CoreTime(idle=core.idle + getattr(core, "iowait", 0), total=sum(core[:TIMES_WITHOUT_GUESTS]))
        for number, core in enumerate(cores)
        if number in allowed
    ]


class SystemMeter:
    """Samples the cores of one process. `own_seconds` gives the CPU time that does not count as others' load."""

    def __init__(self, pid: int = 0, own_seconds: Callable[[], float] = time.process_time) -> None:
        self.pid = pid
        self.read_own_seconds = own_seconds
        self.read_clocks()

    def read_clocks(self) -> None:
        self.cores = core_times(self.pid)
        self.own_seconds = self.read_own_seconds()
        self.sampled_at = time.perf_counter()

    @property
    def is_due(self) -> bool:
        return time.perf_counter() - self.sampled_at >= SECONDS_BETWEEN_SAMPLES

    def sample(self, weights_resident: int | None = None) -> SystemLoad:
        """Give the load since the sample before, or only the memory if too little time has passed."""
        sample = SystemLoad(free_bytes=free_memory(), weights_resident=weights_resident)
        seconds = time.perf_counter() - self.sampled_at
        if seconds < SHORTEST_LOAD_SECONDS:
            return sample
        cores_before = self.cores
        own_before = self.own_seconds
        self.read_clocks()
        loads = [now.load_since(before) for now, before in zip(self.cores, cores_before, strict=False)]
        own_load = (self.own_seconds - own_before) / seconds
        sample.core_load = [round(load, 2) for load in loads]
        sample.others_load = round(max(0.0, sum(loads) - own_load), 2)
        return sample
