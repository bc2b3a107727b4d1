"""Takes readings of a server's processes, and of the machine around them."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from llmtop.engine.meters.process import ProcessMeter, status_number
from llmtop.engine.meters.scheduling import SchedulingMeter
from llmtop.engine.meters.system import SystemMeter
from llmtop.engine.records.readings import Counters, Scheduling, SystemLoad
from llmtop.engine.servers.workers import Workers

# Reading the page tables holds a lock of the server's for milliseconds, so it is rare while the server works.
SECONDS_BETWEEN_PAGE_TABLES = 10.0
SECONDS_BETWEEN_PAGE_TABLES_AT_WORK = 60.0
CPUCLOCK_SCHED = 2  # from Linux's posix-timers.h


class FamilyClock:
    """Sums the CPU time of processes that come and go."""

    def __init__(self) -> None:
        self.seconds_by_process: dict[psutil.Process, float] = {}
        self.total = 0.0

    def include(self, pid: int) -> None:
        """Count a process's time from now on."""
        if any(process.pid == pid for process in self.seconds_by_process):
            return
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            self.seconds_by_process[process] = cpu_seconds(process)

    def read(self) -> float:
        """Give the CPU seconds that all of them have used since they were included."""
        for process, before in list(self.seconds_by_process.items()):
            try:
                self.seconds_by_process[process] = cpu_seconds(process)
                self.total += self.seconds_by_process[process] - before
            except psutil.Error:
                del self.seconds_by_process[process]
        return self.total


def cpu_seconds(process: psutil.Process) -> float:
    """Give the CPU time that a process has used, as finely as the system tells it.

    psutil's figure moves in ticks of 10 ms on Linux, and one tick between two close looks would pass for work. So the
    process's own CPU clock is read there, which any user may do.
    """
    if sys.platform != "linux":
        times = process.cpu_times()
        return times.user + times.system
    clock_id = (~process.pid << 3) | CPUCLOCK_SCHED  # as clock_getcpuclockid(3) makes it, which Python lacks
    try:
        return time.clock_gettime(clock_id)
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None


class ServerMeters:
    """Follows the process that does a server's work. Neither the server's time nor llmtop's counts as others' load."""

    def __init__(self) -> None:
        self.clock = FamilyClock()
        self.clock.include(os.getpid())
        self.clock.include(os.getppid())
        self.pid: int | None = None
        self.process: ProcessMeter | None = None
        self.system: SystemMeter | None = None
        self.scheduling: SchedulingMeter | None = None
        self.workers: Workers | None = None
        self.last_size: Counters | None = None  # that no sample has given yet
        self.page_tables_read_at: float | None = None
        self.has_worked = False  # since then

    def follow(self, pid: int, weight_files: Iterable[Path] = ()) -> None:
        """Take the next readings from this process."""
        if pid != self.pid:
            self.pid = pid
            self.page_tables_read_at = None
            self.clock.include(pid)
            self.process = None
            self.system = None
            self.scheduling = None
            self.workers = None
            with suppress(psutil.Error, OSError):
                self.process = ProcessMeter(pid)
                self.system = SystemMeter(pid, self.clock.read)
                self.scheduling = SchedulingMeter(pid)
        if self.process:
            self.process.weight_files |= {str(path) for path in weight_files}

    def include_workers(self) -> None:
        """Count the descendants of the followed process as part of it."""
        if self.process is None:
            return
        self.workers = self.workers or Workers(self.process.process)
        self.workers.look()
        for pid in self.workers.meters:
            self.clock.include(pid)

    def note_size(self) -> None:
        """Note the process's size and the system's record of its peak, since it may end before the next sample."""
        if self.process is None:
            return
        status = Path(f"/proc/{self.pid}/status")
        kilobytes = status_number(status, b"VmRSS")
        peak_kilobytes = status_number(status, b"VmHWM")
        if kilobytes and peak_kilobytes:
            self.process.peak_rss = max(self.process.peak_rss, peak_kilobytes * 1024)
            self.last_size = Counters(rss=kilobytes * 1024, peak_rss=self.process.peak_rss)

    def are_page_tables_due(self, *, is_busy: bool) -> bool:
        """They are read once for each process, and again only after it has worked and some time has passed."""
        if self.page_tables_read_at is None:
            return True
        seconds = SECONDS_BETWEEN_PAGE_TABLES_AT_WORK if is_busy else SECONDS_BETWEEN_PAGE_TABLES
        return self.has_worked and time.monotonic() > self.page_tables_read_at + seconds

    def sample_scheduling(self) -> Scheduling | None:
        """Read how the process's threads were run. Only Linux tells."""
        if self.scheduling is None:
            return None
        try:
            scheduling = self.scheduling.sample()
        except OSError:
            return None
        if self.workers:
            self.workers.add_scheduling(scheduling)
        return scheduling

    def sample(self, *, is_busy: bool) -> tuple[Counters | None, SystemLoad | None]:
        """Read the counters. A process that has ended gives its last size once, and then nothing."""
        if self.process is None or self.system is None:
            return None, None
        self.has_worked = self.has_worked or is_busy
        self.note_size()
        last_size = None if self.workers else self.last_size  # It leaves the workers out.
        self.last_size = None
        try:
            if self.process.weight_files and self.are_page_tables_due(is_busy=is_busy):
                self.process.read_page_tables()
                self.page_tables_read_at = time.monotonic()
                self.has_worked = False
            counters = self.process.sample()
            load = self.system.sample(self.process.weights_resident)
        except (psutil.Error, OSError):
            return last_size, None
        if not counters.rss:
            return last_size, None
        return self.workers.add_counters(counters) if self.workers else counters, load
