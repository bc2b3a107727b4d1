"""How a server was loaded, and how the system ran its process. What was not measured gets no line."""

from llmtop.engine.analysis.report_format import Report, Symptoms
from llmtop.engine.analysis.wording import counted
from llmtop.exports.document import Facts
from llmtop.tui.text import figure, megabytes, percent


def queue_line(report: Report) -> str:
    """Give the longest queue, if the server counts it."""
    most = report.serving.most_queued
    if most is None:
        return ""
    return f"up to {counted(most, 'request')} waited" if most else "empty at every poll"


def load(report: Report) -> Facts:
    """Say how long the server was watched, and how full it was while it worked."""
    symptoms = report.symptoms
    if symptoms is None or not symptoms.watched_s:
        return Facts("", [])
    watched = f"{symptoms.watched_s:,.0f} s"
    if symptoms.busy_s:
        watched += f", and at work for about {symptoms.busy_s:,.0f} s"
    slots = [f"{symptoms.slots:,}"] if symptoms.slots else []
    if symptoms.mean_running:
        slots.append(f"{symptoms.mean_running:.1f} in use on average")
    pairs = [("watched", watched), ("slots", ", ".join(slots)), ("queue", queue_line(report))]
    if symptoms.reloads:
        pairs.append(("reloads", f"{symptoms.reloads:,}"))
    return Facts("Load", [pair for pair in pairs if pair[1]])


def scheduling_pairs(symptoms: Symptoms) -> list[tuple[str, str]]:
    """Describe the time in which the server worked."""
    pairs = []
    if symptoms.cores_used:
        seconds = figure(symptoms.cores_used * symptoms.busy_s, "s")
        pairs.append(("CPU time", f"{seconds} while at work, which is {symptoms.cores_used:.1f} cores"))
    if symptoms.busy_threads and symptoms.allowed_cores:
        allowed = counted(symptoms.allowed_cores, "allowed core")
        pairs.append(("threads", f"{symptoms.busy_threads:,} busy, on {allowed}"))
    if symptoms.wait_share is not None:
        pairs.append(("waits", f"{percent(symptoms.wait_share)} of its threads' time, for a core"))
    if symptoms.quota_cores or symptoms.throttled_s:
        quota = f" by a quota of {symptoms.quota_cores:g} cores" if symptoms.quota_cores else ""
        pairs.append(("throttled", f"{symptoms.throttled_s:.1f} s{quota}"))
    if symptoms.others_load is not None:
        pairs.append(("other processes", f"{symptoms.others_load:.1f} cores"))
    if symptoms.swap_mb:
        pairs.append(("swapped out", megabytes(symptoms.swap_mb)))
    return pairs


def process(report: Report) -> Facts:
    """Give the memory, faults and CPU time of the process that ran the model."""
    use = report.memory
    pairs = []
    if use.peak_rss_mb:
        pairs.append(("peak RSS", megabytes(use.peak_rss_mb)))
    if use.weights_mapped_mb and use.weights_resident_mb:
        weights = f"{megabytes(use.weights_mapped_mb)} mapped*, {megabytes(use.weights_resident_mb)} resident"
        pairs.append(("weights", weights))
    if use.kv_cache_mb:
        pairs.append(("KV cache*", f"{megabytes(use.kv_cache_mb)} allocated"))  # The probe sees whole buffers.
    if use.minor_faults is not None and use.major_faults is not None:
        pairs.append(("page faults", f"{use.minor_faults:,} minor, {use.major_faults:,} major"))
    if report.symptoms and report.source.pid:
        pairs += scheduling_pairs(report.symptoms)
    return Facts("Process", pairs)
