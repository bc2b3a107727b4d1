"""Time, memory and power by device."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llmtop.engine.analysis.report_format import Device
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.descriptions import Placement
from llmtop.engine.records.readings import DeviceCounters
from llmtop.engine.records.stages import HOST

COPY_STAGE = re.compile(r"copy (.+)→(.+)")
NOT_LOCAL_GPUS = ("CPU", "RPC", "BLAS")  # how ggml's names of all other devices begin
LEAST_THROTTLED_SAMPLES = 2


class Sample(NamedTuple):
    """What a device's sensors said once, and whether the model had worked since the sample before."""

    counters: DeviceCounters
    is_busy: bool


def ggml_name(device: str) -> str:
    """Name a stage's device as ggml does."""
    return "CPU" if device == HOST else device


def device_shares(totals: Totals) -> dict[str, float]:
    """Give the share of the steps' time in which each device worked. Copies between devices are left out."""
    shares: dict[str, float] = defaultdict(float)
    for stage, ns in zip(totals.stages, totals.ns.tolist(), strict=True):
        if ns and not COPY_STAGE.fullmatch(stage.name):
            shares[ggml_name(stage.device)] += ns / totals.wall_ns
    return dict(shares)


def copy_shares(totals: Totals) -> dict[str, float]:
    """Give the share of the steps' time in copies to and from each device. A copy counts for both of its ends."""
    shares: dict[str, float] = defaultdict(float)
    for stage, ns in zip(totals.stages, totals.ns.tolist(), strict=True):
        if ns and (copy := COPY_STAGE.fullmatch(stage.name)):
            for end in dict.fromkeys(map(ggml_name, copy.groups())):
                shares[end] += ns / totals.wall_ns
    return dict(shares)


def match_sensors(samples: dict[str, list[Sample]], placements: Sequence[Placement]) -> None:
    """Put the samples of a GPU that its sensor could only number under ggml's name, where just one GPU can be meant."""
    local = [each for each in placements if not each.device.startswith(NOT_LOCAL_GPUS)]
    unsensed = [each for each in local if each.device not in samples]
    for placement in unsensed:
        numbered = {name: some[-1].counters for name, some in samples.items() if name.startswith("GPU")}
        in_use = {name: counters for name, counters in numbered.items() if counters.process_bytes != 0}
        matches = [name for name, counters in in_use.items() if counters.description == placement.description]
        if not matches and len(unsensed) == 1:
            matches = [name for name, counters in in_use.items() if counters.process_bytes]
        if len(matches) == 1:
            samples[placement.device] = samples.pop(matches[0])


def device_rows(
    totals: Totals, placements: Sequence[Placement], samples: Iterable[Sample], generated_tokens: int
) -> list[Device]:
    """List each device that ran a stage, holds a part of the model, or has a sensor."""
    shares = device_shares(totals)
    copies = copy_shares(totals)
    placed = {placement.device: placement for placement in placements}
    sensed: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.counters.former_name in sensed:
            sensed[sample.counters.name] += sensed.pop(sample.counters.former_name)
        sensed[sample.counters.name].append(sample)
    match_sensors(sensed, placements)
    rows = []
    for name in dict.fromkeys([*shares, *placed, *copies, *sensed]):
        row = sensed_row(name, sensed[name], generated_tokens)
        row.share = shares.get(name, 0.0) if shares else None
        row.copy_share = copies.get(name, 0.0) if copies else None
        own = [ggml_name(stage.device) == name and not COPY_STAGE.fullmatch(stage.name) for stage in totals.stages]
        row.gb_s = ratio(totals.bytes[own].sum(), totals.ns[own].sum()) if any(own) else None
        if name in placed:
            add_placement(row, placed[name])
        rows.append(row)
    return sorted(rows, key=lambda row: row.name != "CPU")


def nearness_to_a_gpus_limit(devices: Sequence[Device]) -> str:
    """Say how near the GPU with most of a token's time comes to its rated bandwidth. Without a figure, say nothing."""
    gpus = [device for device in devices if device.name != "CPU" and device.share]
    gpu = max(gpus, key=lambda device: device.share or 0, default=None)
    if gpu is None or not gpu.gb_s or not gpu.rated_gb_s:
        return ""
    return f"{gpu.name} reads {gpu.gb_s:,.0f} GB/s, {gpu.gb_s / gpu.rated_gb_s:.0%} of its rated {gpu.rated_gb_s:,.0f}."


def sensed_row(name: str, samples: Sequence[Sample], generated_tokens: int) -> Device:
    """Sum up a device's sensors. Memory is the latest known, and power and clocks are those of the time of work."""
    newest_first = [sample.counters for sample in reversed(samples)]
    busy = [sample.counters for sample in samples if sample.is_busy]
    joules = sum(counters.joules or 0 for counters in busy)
    reasons = Counter(reason for counters in busy for reason in counters.throttle_reasons)
    lasting = max(LEAST_THROTTLED_SAMPLES, len(busy) / 2)  # A passing reason says nothing of the whole time.
    return Device(
        name=name,
        description=newest_first[0].description if samples else "",
        is_integrated=next((each.is_integrated for each in newest_first if each.is_integrated is not None), None),
        share=None,
        weights_mb=first_megabytes(each.weight_bytes for each in newest_first),
        used_mb=first_megabytes(each.used_bytes for each in newest_first),
        total_mb=first_megabytes(each.total_bytes for each in newest_first),
        # A process that is ending has given its memory back, so this is the most that it held.
        process_mb=most_megabytes(each.process_bytes for each in newest_first),
        spilled_mb=first_megabytes(each.spilled_bytes for each in busy[::-1] or newest_first),
        watts=mean(each.watts for each in busy or newest_first),
        joules_per_token=ratio(joules, generated_tokens),
        busy_share=mean(each.busy_share for each in busy),
        clock_mhz=mean(each.clock_mhz for each in busy),
        max_clock_mhz=next((each.max_clock_mhz for each in newest_first if each.max_clock_mhz), None),
        rated_gb_s=next((each.rated_gb_s for each in newest_first if each.rated_gb_s), None),
        throttle_reasons=sorted(reason for reason, count in reasons.items() if count >= lasting),
    )


def add_placement(row: Device, placement: Placement) -> None:
    """Fill in what of the model lies on a device. ggml's sizes take the place of a sensor's."""
    row.description = placement.description or row.description
    row.layers = list(placement.layers)
    row.expert_layers = list(placement.expert_layers)
    row.has_head = placement.has_head
    row.weights_mb = megabytes(placement.weight_bytes)
    row.embedding_mb = megabytes(placement.embedding_bytes)
    row.experts_mb = megabytes(placement.expert_bytes)
    row.kv_cache_mb = megabytes(placement.state_bytes)
    row.scratch_mb = megabytes(placement.scratch_bytes)
    row.total_mb = row.total_mb or megabytes(placement.total_bytes)


def mean(values: Iterable[float | None]) -> float | None:
    """Average the values that are known, or give None if none is."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def first_megabytes(counts: Iterable[int | None]) -> float | None:
    """Give the first known count of bytes, in MB."""
    return megabytes(next((count for count in counts if count is not None), None))


def most_megabytes(counts: Iterable[int | None]) -> float | None:
    """Give the largest known count of bytes, in MB."""
    return megabytes(max((count for count in counts if count is not None), default=None))


def megabytes(count: int | None) -> float | None:
    return None if count is None else count / 1e6
