"""Reads what the system counts for one process: this one, or another that is given by its pid."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from llmtop.engine.records.readings import Counters

if sys.platform != "win32":
    import resource

# Places in /proc/PID/stat, counted from the field after the program's name.
STAT_MINOR_FAULTS = 7
STAT_MAJOR_FAULTS = 9


class Usage(NamedTuple):
    """Counts since the process began. What this system does not tell is None."""

    cpu_ns: int
    minor_faults: int | None = None
    major_faults: int | None = None
    involuntary_switches: int | None = None


def own_usage(process: psutil.Process) -> Usage:
    """Read this process's counts, quickly enough to do so after every step."""
    if sys.platform == "win32":
        return Usage(time.process_time_ns(), minor_faults=process.memory_info().num_page_faults)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return Usage(
        cpu_ns=time.process_time_ns(),
        minor_faults=usage.ru_minflt,
        major_faults=usage.ru_majflt,
        involuntary_switches=usage.ru_nivcsw,
    )


def status_number(path: Path, name: bytes) -> int | None:
    """Read one number from a `status` file in /proc. A process or thread that has ended gives None."""
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            if line.startswith(name + b":"):
                return int(line.split()[1])
    return None


def usage_without_proc(process: psutil.Process, cpu_ns: int) -> Usage:
    """Take the faults from psutil. macOS tells which of them read from disk, and Windows does not."""
    memory = process.memory_info()._asdict()
    if "pageins" in memory:
        return Usage(cpu_ns, minor_faults=memory["pfaults"] - memory["pageins"], major_faults=memory["pageins"])
    return Usage(cpu_ns, minor_faults=memory.get("num_page_faults"))


def other_usage(process: psutil.Process) -> Usage:
    """Read another process's counts. On Linux, any user may read these."""
    times = process.cpu_times()
    cpu_ns = round((times.user + times.system) * 1e9)
    if sys.platform != "linux":
        return usage_without_proc(process, cpu_ns)
    folder = Path(f"/proc/{process.pid}")
    try:
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        # The process's own status file counts the switches of its first thread alone.
        switches = [status_number(task / "status", b"nonvoluntary_ctxt_switches") for task in folder.glob("task/*")]
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None
    return Usage(
        cpu_ns=cpu_ns,
        minor_faults=int(fields[STAT_MINOR_FAULTS]),
        major_faults=int(fields[STAT_MAJOR_FAULTS]),
        involuntary_switches=sum(filter(None, switches)),
    )


def growth(now: int | None, before: int | None) -> int | None:
    """Give a count's increase. A sum over threads falls when one of them ends, which counts as no increase."""
    if now is None:
        return None
    return max(0, now - (before or 0))


class ProcessMeter:
    """Samples one process. Once that has ended, sampling raises `psutil.NoSuchProcess`."""

    def __init__(self, pid: int | None = None, weight_files: Iterable[Path] = ()) -> None:
        self.process = psutil.Process(pid)
        self.read_usage = own_usage if self.process.pid == os.getpid() else other_usage
        self.weight_files = {str(path.resolve()) for path in weight_files}
        self.usage = self.read_usage(self.process)
        self.peak_rss = 0
        self.weights_resident: int | None = None

    def sample(self) -> Counters:
        """Give the process's size now, and its counts since the sample before."""
        before = self.usage
        self.usage = self.read_usage(self.process)
        memory = self.process.memory_info()
        self.peak_rss = max(self.peak_rss, memory.rss, getattr(memory, "peak_wset", 0))  # Windows keeps the peak.
        return Counters(
            rss=memory.rss,
            peak_rss=self.peak_rss,
            minor_faults=growth(self.usage.minor_faults, before.minor_faults),
            major_faults=growth(self.usage.major_faults, before.major_faults),
            involuntary_switches=growth(self.usage.involuntary_switches, before.involuntary_switches),
            cpu_ns=growth(self.usage.cpu_ns, before.cpu_ns),
        )

    def read_page_tables(self) -> None:
        """Update `weights_resident` and the peak RSS. This takes milliseconds for each gigabyte, and needs Linux."""
        if sys.platform != "linux":
            return
        with suppress(OSError, psutil.Error):
            areas = self.process.memory_maps()
            self.weights_resident = sum(area.rss for area in areas if area.path in self.weight_files)
        # ru_maxrss would not do: it starts at the size of the parent that forked the process.
        peak_kilobytes = status_number(Path(f"/proc/{self.process.pid}/status"), b"VmHWM")
        if peak_kilobytes is not None:
            self.peak_rss = peak_kilobytes << 10
