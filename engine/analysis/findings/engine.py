"""Findings about the engine's own code."""

from engine.analysis.findings.offload import processor_matters
from engine.analysis.results import Finding, Report

ADVICE_BY_KERNEL = {
    "general": "Its weight type has no vector kernel: try another quantization.",
    "numpy": "It runs in plain numpy: try --kernels vector and --flash-attn on.",
}


def far_under_the_roof(report: Report) -> Finding | None:
    slow = [row for row in report.stages if row.share >= 0.1 and row.efficiency and row.efficiency < 0.3]
    if not slow:
        return None
    row = slow[0]
    advice = (text for kernel, text in ADVICE_BY_KERNEL.items() if kernel in row.kernel)
    return Finding(
        name="under_the_roof",
        engine=report.engine,
        gain=row.share * (1 - (row.efficiency or 0)),
        summary=f"{row.name} takes {row.share:.0%} of a token and reaches {row.efficiency:.0%} of its roof.",
        evidence=f"It does {row.gb_s or 0:.1f} GB/s and {row.gflop_s or 0:.1f} GFLOP/s, {row.mean_us:,.0f} µs a call.",
        advice=next(advice, "Compare another engine or quantization with llmtop bench."),
    )


def slow_build(report: Report) -> Finding | None:
    missing = report.engine_info.missing_instructions
    if not missing or not processor_matters(report):
        return None
    return Finding(
        name="slow_build",
        engine=report.engine,
        gain=0.7 if "AVX2" in missing else 0.15,
        summary=f"This build of {report.engine} leaves the processor's vector instructions unused.",
        evidence=f"The processor has {', '.join(missing)}; the build does not.",
        advice="Build it on this machine, with GGML_NATIVE=ON.",
    )
