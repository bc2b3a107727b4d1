"""Reads NVIDIA's GPUs through NVML."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from llmtop.engine.meters.sysfs import cards_of, is_asleep
from llmtop.engine.records.readings import DeviceCounters

SM_CLOCK = 1  # NVML_CLOCK_SM: the clock of the cores that compute
MEMORY_CLOCK = 2  # NVML_CLOCK_MEM. Whatever the kind of memory, each line carries two bits for a tick of it.
# The bits of nvmlClocksEventReason that hold a working card back.
THROTTLE_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


class Card(NamedTuple):
    """What does not change about a GPU."""

    handle: Any
    uuid: str
    description: str
    folder: Path | None = None  # in sysfs
    rated_gb_s: float | None = None


def ask(function: str, *arguments: object) -> Any:
    """Call NVML. A query that fails, or that this card or driver does not support, gives None."""
    import pynvml  # It takes tens of milliseconds to import.

    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError:
        return None


def rated_gb_s(handle: Any) -> float | None:
    """Give a card's memory bandwidth as its maker rates it, if the driver tells the two figures behind that."""
    lines = ask("nvmlDeviceGetMemoryBusWidth", handle)
    megahertz = ask("nvmlDeviceGetMaxClockInfo", handle, MEMORY_CLOCK)
    return lines * 2 * megahertz / 8 / 1000 if lines and megahertz else None


def cuda_order(cards: Sequence[Card], variables: Mapping[str, str]) -> list[str]:
    """List the UUIDs of CUDA0, CUDA1 and so on, as far as they are certain.

    NVML counts along the bus. CUDA puts the fastest card first, which is the same only among cards of one kind.
    """
    is_alike = len({card.description for card in cards}) == 1
    numbered = [card.uuid for card in cards] if is_alike or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else []
    if "CUDA_VISIBLE_DEVICES" not in variables:
        return numbered
    order = []
    for entry in map(str.strip, variables["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            matches = numbered[int(entry) : int(entry) + 1]
        else:
            matches = [card.uuid for card in cards if entry and card.uuid.startswith(entry)]
        if len(matches) != 1:  # CUDA too ignores all that follows an invalid entry.
            break
        order += matches
    return order


class NvidiaMeter:
    """Samples NVIDIA's GPUs for one process. NVML can take seconds to start, and samples are empty until then."""

    def __init__(self, pid: int, root: Path) -> None:
        self.pid = pid
        self.folders = cards_of("nvidia", root)
        is_outside_sysfs = sys.platform == "win32" or (root / "dev/dxg").exists()  # The second is WSL's GPU.
        self.has_driver = bool(self.folders) or is_outside_sysfs
        # NVML gives the host's process ids, which mean nothing in a container.
        self.knows_pids = sys.platform == "win32"
        with suppress(OSError):
            self.knows_pids = str((root / "proc/self/ns/pid").readlink()) == HOST_PID_NAMESPACE
        self.opening: threading.Thread | None = None
        self.cards: list[Card] = []
        self.cuda_uuids: list[str] = []
        self.unused: set[str] = set()  # UUIDs
        self.energy: dict[str, tuple[int, float]] = {}  # by UUID: millijoules, and when they were read

    def start(self) -> None:
        """Begin to open NVML on a thread, once."""
        if self.has_driver and self.opening is None:
            self.opening = threading.Thread(target=self.open, name="nvml", daemon=True)
            self.opening.start()

    def open(self) -> None:
        """Start NVML, list the cards, and work out the numbers that CUDA gives them in the process."""
        ask("nvmlInit")
        cards = []
        for index in range(ask("nvmlDeviceGetCount") or 0):
            if (handle := ask("nvmlDeviceGetHandleByIndex", index)) is None:
                continue
            pci = ask("nvmlDeviceGetPciInfo", handle)
            address = pci.busId.lower() if pci else ""  # NVML writes its domain with four more digits than sysfs.
            card = Card(
                handle=handle,
                uuid=ask("nvmlDeviceGetUUID", handle) or str(index),
                description=ask("nvmlDeviceGetName", handle) or "NVIDIA GPU",
                folder=next((folder for folder in self.folders if address.endswith(folder.name)), None),
                rated_gb_s=rated_gb_s(handle),
            )
            cards.append(card)
        with suppress(psutil.Error):
            self.cuda_uuids = cuda_order(cards, psutil.Process(self.pid).environ())
        self.cards = cards

    def sample(self, *, is_busy: bool) -> list[DeviceCounters]:
        """While the process is idle, a card that it does not use is left alone, so that it can fall asleep."""
        if self.opening is None and self.folders and all(map(is_asleep, self.folders)):
            return [DeviceCounters(name="", description="NVIDIA GPU", process_bytes=0) for _ in self.folders]
        self.start()
        return [self.sample_card(card, is_busy=is_busy) for card in self.cards]

    def sample_card(self, card: Card, *, is_busy: bool) -> DeviceCounters:
        """Read one card's sensors, unless that would wake it or keep it awake."""
        counters = DeviceCounters(name="", description=card.description, rated_gb_s=card.rated_gb_s)
        if (card.folder and is_asleep(card.folder)) or (card.uuid in self.unused and not is_busy):
            self.energy.pop(card.uuid, None)
            counters.process_bytes = 0
            return counters
        self.add_process(counters, card)
        self.add_energy(counters, card)
        if memory := ask("nvmlDeviceGetMemoryInfo", card.handle):  # A machine with unified memory has none.
            counters.used_bytes = memory.used
            counters.total_bytes = memory.total
        if rates := ask("nvmlDeviceGetUtilizationRates", card.handle):
            counters.busy_share = rates.gpu / 100
        counters.clock_mhz = ask("nvmlDeviceGetClockInfo", card.handle, SM_CLOCK)
        counters.max_clock_mhz = ask("nvmlDeviceGetMaxClockInfo", card.handle, SM_CLOCK)
        bits = ask("nvmlDeviceGetCurrentClocksEventReasons", card.handle)
        if bits is None:  # Older drivers have it under this name.
            bits = ask("nvmlDeviceGetCurrentClocksThrottleReasons", card.handle) or 0
        counters.throttle_reasons = tuple(sorted({name for bit, name in THROTTLE_REASONS.items() if bits & bit}))
        return counters

    def add_process(self, counters: DeviceCounters, card: Card) -> None:
        """Find the process among the card's users. CUDA's are compute processes, and Vulkan's are graphics ones."""
        compute = ask("nvmlDeviceGetComputeRunningProcesses", card.handle)
        graphics = ask("nvmlDeviceGetGraphicsRunningProcesses", card.handle)
        if not self.knows_pids or compute is None:
            return
        computing = [user for user in compute if user.pid == self.pid]
        drawing = [user for user in graphics or [] if user.pid == self.pid]
        if users := computing or drawing:
            counters.process_bytes = users[0].usedGpuMemory  # None under Windows
            self.unused.discard(card.uuid)
        else:
            counters.process_bytes = 0
            self.unused.add(card.uuid)
        if computing and not drawing and card.uuid in self.cuda_uuids:
            counters.name = f"CUDA{self.cuda_uuids.index(card.uuid)}"

    def add_energy(self, counters: DeviceCounters, card: Card) -> None:
        """Cards before Volta have no energy counter, and give only their power."""
        millijoules = ask("nvmlDeviceGetTotalEnergyConsumption", card.handle)
        now = time.perf_counter()
        before = self.energy.pop(card.uuid, None)
        if millijoules is not None:
            self.energy[card.uuid] = (millijoules, now)
        if before and millijoules is not None:
            millijoules_before, before_at = before
            if millijoules >= millijoules_before:  # It starts again when the driver is reloaded.
                counters.joules = (millijoules - millijoules_before) / 1e3
                counters.watts = counters.joules / max(now - before_at, 1e-6)
        elif (milliwatts := ask("nvmlDeviceGetPowerUsage", card.handle)) is not None:
            counters.watts = milliwatts / 1e3
