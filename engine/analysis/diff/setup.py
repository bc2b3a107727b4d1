"""Sets two recordings side by side, with no verdict: their settings, their figures and their loads."""

from operator import attrgetter

from llmtop.engine.analysis.diff.diff_format import Difference, Figure
from llmtop.engine.analysis.diff.stages import have_similar_passes
from llmtop.engine.analysis.report import Analysis
from llmtop.engine.analysis.report_format import Report

# These are paths in a `Report`.
COMPARED = (
    "source.program",
    "model.name",
    "model.architecture",
    "model.mix",
    "model.parameters",
    "engine_info.title",
    "engine_info.version",
    "threads",
    "settings.context",
    "settings.batch",
    "settings.flash_attention",
    "settings.cache_type",
    "settings.gpu_layers",
    "settings.delay",
    "settings.library",
    "machine.processor",
    "machine.cores",
    "machine.system",
    "decode.first_position",
    "decode.last_position",
    "audio_s",
)
ZERO_IF_UNKNOWN = ("threads", "settings.context", "settings.batch")
PORT_FLAG = "--port"  # Ollama and a router give each runner a port by chance.
FIGURES = (
    "decode.tok_s",
    "prefill.tok_s",
    "ttft_ms",
    "decode.latency_ms.p50",
    "decode.latency_ms.p99",
    "memory.peak_rss_mb",
    "rtf",
)


def versions_of(report: Report) -> dict[str, str]:
    """Split a watched program's version, such as "b9222-1a2b3c4, ggml 0.12.0", into its own and ggml's."""
    parts = filter(None, report.engine_info.version.split(", "))
    return {"ggml" if part.startswith("ggml ") else "program": part for part in parts}


def versions_differ(a: Report, b: Report) -> bool:
    """Compare like with like. Only the probe tells ggml's version, and a server may tell its own too late."""
    if "own" in (a.source.kind, b.source.kind):
        return a.engine_info.version != b.engine_info.version
    versions_a = versions_of(a)
    versions_b = versions_of(b)
    return any(versions_a[kind] != versions_b[kind] for kind in versions_a if kind in versions_b)


def differences(a: Report, b: Report) -> list[Difference]:
    """Give the parts of the setup that differ."""
    found = []
    for name in COMPARED:
        value_a, value_b = map(attrgetter(name), (a, b))
        if name == "engine_info.version" and not versions_differ(a, b):
            continue
        is_unknown = None in (value_a, value_b) or (name in ZERO_IF_UNKNOWN and 0 in (value_a, value_b))
        is_unseen = "server" in (a.source.kind, b.source.kind) and is_unknown
        if value_a != value_b and not is_unseen:
            found.append(Difference(name.replace("engine_info", "engine"), str(value_a), str(value_b)))
    for flag in a.flags | b.flags:
        if flag != PORT_FLAG and a.flags.get(flag) != b.flags.get(flag):
            value_a, value_b = (side.flags.get(flag, "not given") or "given" for side in (a, b))
            found.append(Difference(flag, value_a, value_b))
    return found


def models_left_out(a: Report, b: Report) -> list[str]:
    """Say which model stands for a side that has several."""
    return [
        f"{side} has several models or loads, and {report.model.short_name} was compared. --served-model chooses one."
        for side, report in (("A", a), ("B", b))
        if report.has_several_models
    ]


def unequal_work(a: Analysis, b: Analysis) -> list[str]:
    """Name the phases whose passes differ in size. A token costs less in a larger pass, whatever the engine."""
    notes = []
    for name, phase_a in a.phases.items():
        phase_b = b.phases.get(name)
        if phase_b is None or not phase_a.tokens or not phase_b.tokens or a.is_polled or b.is_polled:
            continue
        size_a = phase_a.tokens / phase_a.passes
        size_b = phase_b.tokens / phase_b.passes
        if not have_similar_passes(phase_a, phase_b):
            notes.append(f"The loads differ: a {name} pass holds {size_a:.1f} tokens in A and {size_b:.1f} in B.")
    return notes


def figures(a: Report, b: Report) -> list[Figure]:
    """Give the main figures that either side has."""
    both = [Figure(name, a=attrgetter(name)(a), b=attrgetter(name)(b)) for name in FIGURES]
    return [figure for figure in both if figure.a or figure.b]
