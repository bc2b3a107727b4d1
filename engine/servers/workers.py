"""Adds a server's worker processes to its readings. vLLM and SGLang hold the model and do all their work in such."""

from contextlib import suppress

import psutil

from llmtop.engine.analysis.totals import known_sum
from llmtop.engine.meters.process import ProcessMeter
from llmtop.engine.meters.scheduling import SchedulingMeter
from llmtop.engine.records.readings import Counters, Scheduling


def shared_bytes(process: psutil.Process) -> int:
    """Give the part of a process's RSS that lies in files and in shared memory. Only Linux tells."""
    return getattr(process.memory_info(), "shared", 0)


class Workers:
    """The descendants of one process, which come and go."""

    def __init__(self, server: psutil.Process) -> None:
        self.server = server
        self.meters: dict[int, ProcessMeter] = {}  # by pid, as is the next
        self.scheduling: dict[int, SchedulingMeter] = {}
        self.peak_rss = 0

    def look(self) -> None:
        """Begin to meter the workers that have appeared, and forget those that have ended."""
        pids = set()
        with suppress(psutil.Error):
            pids = {child.pid for child in self.server.children(recursive=True)}
        for pid in self.meters.keys() - pids:
            del self.meters[pid]
            self.scheduling.pop(pid, None)
        for pid in pids - self.meters.keys():
            with suppress(psutil.Error, OSError):
                self.meters[pid] = ProcessMeter(pid)
                self.scheduling[pid] = SchedulingMeter(pid)

    def add_counters(self, own: Counters) -> Counters:
        """Add the workers' counters to the server's own.

        They all map the same libraries, and so only the largest of their shared parts counts. The page tables would
        tell more exactly, but reading them holds the workers up.
        """
        samples = []
        shared = []
        with suppress(psutil.Error):
            shared.append(shared_bytes(self.server))
        for meter in self.meters.values():
            with suppress(psutil.Error, OSError):
                sample = meter.sample()
                shared.append(shared_bytes(meter.process))
                samples.append(sample)
        total = Counters(
            **{name: known_sum(getattr(each, name) for each in [own, *samples]) for name in Counters.__struct_fields__}
        )
        total.rss = max(own.rss or 0, (total.rss or 0) - sum(shared) + max(shared, default=0))
        self.peak_rss = max(self.peak_rss, total.rss, own.peak_rss or 0)
        total.peak_rss = self.peak_rss
        return total

    def add_scheduling(self, total: Scheduling) -> None:
        """Add the workers' threads to the server's own. The limits on cores stay the server's, which they inherit."""
        for meter in self.scheduling.values():
            with suppress(OSError):
                sample = meter.sample()
                total.busy_threads += sample.busy_threads
                total.run_ns += sample.run_ns
                total.wait_ns += sample.wait_ns
                total.swap_bytes = known_sum([total.swap_bytes, sample.swap_bytes])
