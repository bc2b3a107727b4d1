"""Reads AMD's GPUs from the files of the amdgpu driver."""

import re
import time
from collections import Counter
from pathlib import Path

from llmtop.engine.meters.sysfs import cards_of, is_asleep, read_number, read_text
from llmtop.engine.records.readings import DeviceCounters

UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def client_bytes(fields: dict[str, str], region: str) -> int:
    """Give what one client holds in `vram` or in `gtt`. Older kernels have only the second key."""
    text = fields.get(f"drm-resident-{region}") or fields.get(f"drm-memory-{region}", "")
    size = re.fullmatch(r"(\d+)\s*(KiB|MiB|)", text)
    return int(size[1]) * UNITS[size[2]] if size else 0


def held_by(process: Path) -> Counter[tuple[str, str]] | None:
    """Give a process's bytes by PCI address and region, or None if its files are forbidden."""
    try:
        descriptors = list((process / "fdinfo").iterdir())
    except OSError:
        return None
    clients = {}  # Several descriptors can stand for one client.
    for descriptor in descriptors:
        fields = dict(re.findall(r"^(drm-[\w-]+):\s*(.*)$", read_text(descriptor), re.MULTILINE))
        if fields.get("drm-driver") == "amdgpu":
            clients[fields.get("drm-pdev", ""), fields.get("drm-client-id")] = fields
    held: Counter[tuple[str, str]] = Counter()
    for (address, _), fields in clients.items():
        for region in ("vram", "gtt"):
            held[address, region] += client_bytes(fields, region)
    return held


def hwmon_number(card: Path, *names: str) -> float | None:
    """Read the first of these sensors that answers, in millions of its unit: watts, or megahertz."""
    for name in names:
        for path in card.glob(f"hwmon/hwmon*/{name}"):
            if (number := read_number(path)) is not None:
                return number / 1e6
    return None


def read_card(card: Path) -> DeviceCounters:
    """Read the sensors of a card that is awake. `DeviceMeter` gives it its name."""
    busy_percent = read_number(card / "gpu_busy_percent")
    clock_levels = re.findall(r"(\d+)mhz", read_text(card / "pp_dpm_sclk").lower())
    labels = [read_text(path) for path in card.glob("hwmon/hwmon*/in*_label")]
    return DeviceCounters(
        name="",
        description=read_text(card / "product_name") or "AMD GPU",
        is_integrated="vddnb" in labels if labels else None,  # Only an APU has a northbridge's voltage.
        used_bytes=read_number(card / "mem_info_vram_used"),
        total_bytes=read_number(card / "mem_info_vram_total"),
        busy_share=None if busy_percent is None else busy_percent / 100,
        clock_mhz=hwmon_number(card, "freq1_input"),
        max_clock_mhz=max(map(float, clock_levels), default=None),
        watts=hwmon_number(card, "power1_average", "power1_input"),
    )


class AmdMeter:
    """Samples AMD's GPUs for one process. These files count no energy, so that is the power times the time."""

    def __init__(self, pid: int, root: Path) -> None:
        self.process = root / f"proc/{pid}"
        self.kfd_process = root / f"sys/class/kfd/kfd/proc/{pid}"
        self.cards = cards_of("amdgpu", root)
        self.sampled_at = time.monotonic()

    def rest(self) -> None:
        """Let time pass without a question to the cards, each of which would put off their sleep."""
        self.sampled_at = time.monotonic()

    def sample(self) -> list[DeviceCounters]:
        if not self.cards:
            return []
        seconds = time.monotonic() - self.sampled_at
        self.sampled_at += seconds
        held = held_by(self.process)
        return [self.sample_card(card, held, seconds) for card in self.cards]

    def sample_card(self, card: Path, held: Counter[tuple[str, str]] | None, seconds: float) -> DeviceCounters:
        """Read one card, and add the process's part of its memory. `held` is what `held_by` gave."""
        if is_asleep(card):
            total = read_number(card / "mem_info_vram_total")  # The driver keeps this, and need not ask the card.
            return DeviceCounters(name="", description="AMD GPU", total_bytes=total, process_bytes=0)
        counters = read_card(card)
        if counters.watts is not None:
            counters.joules = counters.watts * seconds
        if held is None:
            return counters
        own = held[card.name, "vram"]
        borrowed = held[card.name, "gtt"]  # The GTT is system memory that the card can address.
        if counters.is_integrated:  # System memory is its own.
            counters.process_bytes = own + borrowed
            counters.used_bytes = (counters.used_bytes or 0) + (read_number(card / "mem_info_gtt_used") or 0)
            counters.total_bytes = (counters.total_bytes or 0) + (read_number(card / "mem_info_gtt_total") or 0)
        elif own or not self.kfd_process.exists():  # Some kernels leave ROCm's memory out of fdinfo.
            counters.process_bytes = own
            counters.spilled_bytes = borrowed
        return counters
