"""One place at which a model runs, and how hard it works."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.meters import cpu_seconds
from llmtop.engine.servers.models import OutsideModel
from llmtop.engine.servers.polling import Poller

WORKING_SHARE = 0.03  # of a core; answering llmtop's own polls takes less
SHORTEST_LOOK_SECONDS = 0.001  # Two looks at one instant would divide by zero.


@dataclass
class ModelRunner:
    """Where one model runs: a process on this machine, or an address, or both."""

    process: psutil.Process | None
    command: CommandLine
    is_new: bool  # it began after llmtop did
    poller: Poller | None = None
    model: OutsideModel | None = None
    loaded: ModelLoaded | None = None
    settling_s: float = 2.0  # after its model was announced, at which Ollama is next asked where it lies
    load: float = 0.0  # the cores that it used since the look before
    is_stopped: bool = False  # by a signal or a debugger
    cpu_seconds: float | None = None
    looked_at: float = 0.0

    def look(self) -> None:
        """Measure the process's load."""
        now = time.monotonic()
        if self.process:
            with suppress(psutil.Error):
                used = cpu_seconds(self.process)
                if self.cpu_seconds is not None:
                    seconds = max(now - self.looked_at, SHORTEST_LOOK_SECONDS)
                    self.load = (used - self.cpu_seconds) / seconds
                self.cpu_seconds = used
                self.is_stopped = self.process.status() == psutil.STATUS_STOPPED
        self.looked_at = now

    @property
    def is_at_work(self) -> bool:
        """Whether the runner uses the processor. One whose process cannot be seen is always taken to."""
        return self.process is None or self.load >= WORKING_SHARE

    @property
    def age_seconds(self) -> float:
        """The time since the process began, or 0 if that is not known."""
        with suppress(psutil.Error):
            if self.process and sys.platform == "linux":
                # Linux gives the time of its boot only in whole seconds, so both times are counted from the boot.
                began = self.process.create_time() - psutil.boot_time()
                return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - began)
            if self.process:
                return max(0.0, time.time() - self.process.create_time())
        return 0.0
