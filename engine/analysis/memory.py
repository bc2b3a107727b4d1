"""What a process's memory is used for, and what a longer context would take."""

from collections.abc import Sequence

from llmtop.engine.analysis.report_format import MemoryUse
from llmtop.engine.analysis.totals import known_sum, ratio
from llmtop.engine.model.windows import cached_positions
from llmtop.engine.records.header import Header
from llmtop.engine.records.readings import Counters, Reading, SystemLoad
from llmtop.engine.records.steps import SETUP_PHASES, Step


def last_megabytes(samples: Sequence[Counters | SystemLoad], name: str) -> float | None:
    """Give the latest value of a size that not every sample holds."""
    values = (getattr(sample, name) for sample in reversed(samples))
    return next((value / 1e6 for value in values if value is not None), None)


def memory_use(header: Header, steps: Sequence[Step], readings: Sequence[Reading]) -> MemoryUse:
    """Sum up the process's memory. llmtop's own counters are on its steps, and another process's are in readings."""
    read = [reading.process for reading in readings if reading.process]
    counters = [step.counters for step in steps if step.counters] + read
    measured = [step.counters for step in steps if step.counters and step.phase not in SETUP_PHASES] + read
    loads = [step.surroundings for step in steps if step.surroundings]
    loads += [reading.system for reading in readings if reading.system]
    peak_rss = max((sample.peak_rss or sample.rss or 0 for sample in counters), default=0)
    # A short run can end before a reading has seen the buffers that the probe found at its first pass.
    for held in header.placements:
        if held.device == "CPU":
            counters.insert(0, Counters(state_bytes=held.state_bytes or None, scratch_bytes=held.scratch_bytes or None))
    return MemoryUse(
        peak_rss_mb=ratio(peak_rss, 1e6),
        rss_mb=last_megabytes(counters, "rss"),
        weights_mapped_mb=header.model.weight_bytes / 1e6,
        weights_resident_mb=last_megabytes(loads, "weights_resident"),
        kv_cache_mb=last_megabytes(counters, "state_bytes"),
        scratch_mb=last_megabytes(counters, "scratch_bytes"),
        free_mb=last_megabytes(loads, "free_bytes"),
        minor_faults=known_sum(sample.minor_faults for sample in measured),
        major_faults=known_sum(sample.major_faults for sample in measured),
        involuntary_switches=known_sum(sample.involuntary_switches for sample in measured),
    )


def split(use: MemoryUse) -> dict[str, float | None]:
    """Divide the RSS into its uses, in MB. If the resident weights are not known, the rest is not either."""
    parts = {"weights": use.weights_resident_mb, "KV": use.kv_cache_mb, "scratch": use.scratch_mb}
    if use.rss_mb is None or use.weights_resident_mb is None:
        return parts | {"other": None}
    return parts | {"other": max(0.0, use.rss_mb - sum(mb or 0 for mb in parts.values()))}


def projected_cache_bytes(header: Header, context: int) -> int | None:
    """Count a full KV cache from what each token stores. Recurrent state, which does not grow, is left out."""
    windows = {stage.layer: stage.cost.window for stage in header.stages if stage.cost.window}
    if header.engine.name == "numpy":  # It keeps the positions that have left a window.
        windows = {}
    total = 0
    for stage in header.stages:
        if stage.label == "kv_store":
            positions = cached_positions(context, windows.get(stage.layer), header.settings.batch)
            total += positions * stage.cost.bytes.per_token
    return total or None
