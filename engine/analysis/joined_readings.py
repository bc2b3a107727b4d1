"""Joins readings that are alike, so that a bounded number of them can cover a watch of any length."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from llmtop.engine.analysis.polled import is_serving
from llmtop.engine.analysis.symptoms import FAULTS_OF_PAGING, is_busy
from llmtop.engine.records.readings import ClientWaits, Counted, DeviceCounters, Pace, PolledProgress, Reading

S = TypeVar("S", bound=Struct)
# Each of these is the growth since the reading before. Of any other field the latest value stands, or the largest.
GROWTHS = {
    *Counted.__struct_fields__,
    *PolledProgress.__struct_fields__,
    *ClientWaits.__struct_fields__,
    *Pace.__struct_fields__,
    *("since_ns", "dropped_passes", "minor_faults", "major_faults", "involuntary_switches", "cpu_ns"),
    *("run_ns", "wait_ns", "throttled_ns", "joules"),
}
LARGEST = {"peak_rss", "queued", "cache_use", "position", "process_bytes", "most_waiting"}


def joined(parts: Sequence[S]) -> S:
    """Make one struct of several of a kind, which are given in the order of time."""
    fields: dict[str, Any] = {}
    for name in parts[0].__struct_fields__:
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        if not values:
            fields[name] = None
        elif isinstance(values[0], Struct):
            fields[name] = joined(values)
        elif name == "devices":
            fields[name] = joined_devices([device for devices in values for device in devices])
        elif name in LARGEST:
            fields[name] = max(values)
        else:
            fields[name] = sum(values) if name in GROWTHS else values[-1]
    return type(parts[0])(**fields)


def joined_devices(devices: Sequence[DeviceCounters]) -> list[DeviceCounters]:
    by_name = defaultdict(list)
    for device in devices:
        by_name[device.name].append(device)
    return [joined(samples) for samples in by_name.values()]


def kind_of(reading: Reading) -> Hashable:
    """Figures are taken from the readings of one kind, such as the busy ones, so two kinds are never joined."""
    server = reading.server
    is_paging = bool(reading.process and (reading.process.major_faults or 0) >= FAULTS_OF_PAGING)
    state = (server.state, bool(server.queued), server.running) if server else None
    return reading.model, is_busy(reading), is_serving(reading), is_paging, state


def join_readings(readings: Sequence[Reading], window_ns: int) -> list[Reading]:
    """Join the readings of one kind that fall into the same window of time."""
    alike = defaultdict(list)
    for reading in readings:
        alike[reading.at_ns // window_ns, kind_of(reading)].append(reading)
    return sorted((joined(some) for some in alike.values()), key=lambda reading: reading.at_ns)
