"""Findings about the engine's own code."""

from llmtop.engine.analysis.report_format import Finding, Report

ADVICE_BY_KERNEL = {
    "general": "Its weight type has no vector kernel: try another quantization.",
    "numpy": "It runs in plain numpy: try --kernels vector and --flash-attn on.",
}
LARGE_STAGE_SHARE = 0.1  # of a token; a smaller stage is not worth a finding
LOW_EFFICIENCY = 0.3  # of a stage's roof


def far_under_the_roof(report: Report) -> Finding | None:
    """Find the largest stage that is far slower than memory and arithmetic allow."""
    large = [row for row in report.stages if row.share >= LARGE_STAGE_SHARE]
    row = next((row for row in large if row.efficiency and row.efficiency < LOW_EFFICIENCY), None)
    if row is None:
        return None
    advice = (text for kernel, text in ADVICE_BY_KERNEL.items() if kernel in row.kernel)
    return Finding(
        name="under_the_roof",
        engine=report.engine,
        gain=row.share * (1 - (row.efficiency or 0)),
        summary=f"{row.name} takes {row.share:.0%} of a token and reaches {row.efficiency:.0%} of its roof.",
        evidence=f"It does {row.gb_s or 0:.1f} GB/s and {row.gflop_s or 0:.1f} GFLOP/s, {row.mean_us:,.0f} µs a call.",
        advice=next(advice, "Compare another engine or quantization with llmtop bench."),
    )
