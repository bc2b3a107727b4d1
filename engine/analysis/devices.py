"""Time, memory and power by device."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from engine.analysis.results import Device, Phase
from engine.analysis.totals import Totals, ratio
from engine.records.readings import DeviceCounters, Reading
from engine.records.stages import HOST


def ggml_name(device: str) -> str:
    """Name a stage's device as ggml does."""
    return "CPU" if device == HOST else device


def device_shares(totals: Totals) -> dict[str, float]:
    """Give the share of the steps' time in which each device worked."""
    shares: dict[str, float] = defaultdict(float)
    for stage, ns in zip(totals.stages, totals.ns.tolist(), strict=True):
        if ns:
            shares[ggml_name(stage.device)] += ns / totals.wall_ns
    return dict(shares)


def device_rows(phase: Phase, readings: Sequence[Reading], generated_tokens: int) -> list[Device]:
    """List each device that ran a stage of this phase, or that has counters."""
    samples: dict[str, list[DeviceCounters]] = {name: [] for name in phase.device_shares}
    for reading in readings:
        for counters in reading.devices:
            samples.setdefault(counters.name, []).append(counters)
    rows = []
    for name, counters_of_device in samples.items():
        latest = counters_of_device[-1] if counters_of_device else DeviceCounters(name=name)
        watts = [counters.watts for counters in counters_of_device if counters.watts is not None]
        joules = sum(counters.joules or 0 for counters in counters_of_device)
        rows.append(
            Device(
                name=name,
                share=phase.device_shares.get(name, 0.0) if phase.device_shares else None,
                weights_mb=megabytes(latest.weight_bytes),
                used_mb=megabytes(latest.used_bytes),
                total_mb=megabytes(latest.total_bytes),
                watts=statistics.fmean(watts) if watts else None,
                joules_per_token=ratio(joules, generated_tokens),
            )
        )
    return rows


def megabytes(count: int | None) -> float | None:
    return None if count is None else count / 1e6
