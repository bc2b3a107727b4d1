"""Reads the energy that the processor's packages use, from their RAPL counters. Most systems allow only root to."""

import time
from pathlib import Path

from llmtop.engine.meters.sysfs import read_number, read_text
from llmtop.engine.records.readings import DeviceCounters


class RaplMeter:
    """Sums the packages. The zones of cores and of the platform overlap with those, so they are left out."""

    def __init__(self, root: Path) -> None:
        zones = sorted((root / "sys/class/powercap").glob("intel-rapl:*"))  # AMD's have this name too.
        self.packages = [zone for zone in zones if read_text(zone / "name").startswith("package")]
        self.microjoules = self.read_counters()
        self.read_at = time.monotonic()
        if None in self.microjoules:
            self.packages = []

    def read_counters(self) -> list[int | None]:
        return [read_number(package / "energy_uj") for package in self.packages]

    def sample(self) -> list[DeviceCounters]:
        """Give the energy since the sample before."""
        if not self.packages:
            return []
        earlier = self.microjoules
        earlier_at = self.read_at
        self.microjoules = self.read_counters()
        self.read_at = time.monotonic()
        joules = 0.0
        for package, before, now in zip(self.packages, earlier, self.microjoules, strict=True):
            if before is None or now is None:
                return []
            if now < before:  # The counter has wrapped around.
                counter_range = read_number(package / "max_energy_range_uj")
                if counter_range is None:
                    return []
                now += counter_range
            joules += (now - before) / 1e6
        return [DeviceCounters(name="CPU", joules=joules, watts=joules / max(self.read_at - earlier_at, 1e-6))]
