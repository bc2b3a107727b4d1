"""Findings that another model file or a shorter context would remedy."""

from llmtop.engine.analysis.report_format import Finding, Report
from llmtop.engine.records.steps import NOT_FINITE_ADVICE

SMALL_TYPES = ("Q2", "Q3", "Q4", "IQ", "TQ", "MXFP4", "NVFP4", "Q1")
# These are shares of a token's time.
DOMINANT_MATMUL_SHARE = 0.5
LARGE_HEAD_SHARE = 0.25
DEEP_ATTENTION_SHARE = 0.25
# These are shares of the measured bandwidth.
LEAST_BANDWIDTH_SHARE = 0.3  # Below it the kernels are at fault, which `far_under_the_roof` reports.
SATURATED_BANDWIDTH_SHARE = 0.55


def not_finite(report: Report) -> Finding | None:
    """Report logits that were NaN or infinite, which matters more than any speed."""
    if report.not_finite is None:
        return None
    return Finding(
        name="not_finite",
        engine=report.engine,
        gain=1.0,
        summary=report.not_finite.summary,
        evidence=f"Logits were NaN or infinite in {report.not_finite_steps:,} of the steps, so the text means nothing.",
        advice=NOT_FINITE_ADVICE,
    )


def advice_for_whisper(report: Report) -> str | None:
    """Say how a Whisper model gets smaller. llama-quantize cannot read one, and llmtop converts no lower than Q8_0."""
    if report.model.architecture != "whisper":
        return None
    if report.model.main_type.startswith("Q8_0"):
        return "Try a smaller model or faster memory."
    return "Open the model with :Q8_0 after its name."


def bound_by_bandwidth(report: Report) -> Finding | None:
    """Find matmuls that take most of a token, and say whether they use the bandwidth of memory well."""
    matmuls = [row for row in report.stages if row.matmul]
    roof = report.roofline
    share = sum(row.share for row in matmuls)
    ms = sum(row.ms_per_token or 0 for row in matmuls)
    if not ms or not roof.peak_gb_s or roof.bound != "memory" or roof.fits_in_cache:
        return None
    gb_s = sum(row.bytes_per_token or 0 for row in matmuls) / ms / 1e6
    if share < DOMINANT_MATMUL_SHARE or gb_s < LEAST_BANDWIDTH_SHARE * roof.peak_gb_s:
        return None
    evidence = f"They read {gb_s:.1f} GB/s; the measured peak is {roof.peak_gb_s:.1f} GB/s."
    if gb_s < SATURATED_BANDWIDTH_SHARE * roof.peak_gb_s:
        return Finding(
            name="below_bandwidth",
            engine=report.engine,
            gain=share * 0.15,
            summary=f"Matmuls take {share:.0%} of a token and use only {gb_s / roof.peak_gb_s:.0%} of the bandwidth.",
            evidence=evidence,
            advice="Compare thread counts and weight types with llmtop bench.",
        )
    used = f"{gb_s / roof.peak_gb_s:.0%}"
    if gb_s > roof.peak_gb_s:
        used = "all"
        evidence += " So the model is partly in cache, or the peak is stale: run the model with --measure-peaks."
    small = report.model.main_type.startswith(SMALL_TYPES)
    advice = "Try a smaller model or faster memory." if small else "Try a smaller quantization, such as Q4_0."
    return Finding(
        name="bandwidth",
        engine=report.engine,
        gain=share * (0.2 if small else 0.4),
        summary=f"Matmuls take {share:.0%} of a token at {used} of this machine's bandwidth.",
        evidence=evidence,
        advice=advice_for_whisper(report) or advice,
    )


def large_head(report: Report) -> Finding | None:
    """Find an output head that takes much of a token, as in a small model with a large vocabulary."""
    head = next((row for row in report.stages if row.group == "head" and row.matmul), None)
    if head is None or head.share < LARGE_HEAD_SHARE:
        return None
    advice = "Store it in fewer bits, with llama-quantize's --output-tensor-type and --token-embedding-type."
    return Finding(
        name="large_head",
        engine=report.engine,
        gain=head.share * 0.45,
        summary=f"The output head takes {head.share:.0%} of a token.",
        evidence=f"It reads {(head.bytes_per_token or 0) / 1e6:.0f} MB of {'/'.join(head.types)} weights a token.",
        advice=advice_for_whisper(report) or advice,
    )


def attention_overtakes(report: Report) -> Finding | None:
    """Find a context so deep that attention rivals the weights."""
    attention = sum(row.share for row in report.stages if row.name == "attn_core")
    weights = sum(row.share for row in report.stages if row.matmul)
    if attention < DEEP_ATTENTION_SHARE or attention < weights / 2:
        return None
    verb = "has overtaken" if attention > weights else "is catching up with"
    other = "off" if report.settings.flash_attention else "on"
    return Finding(
        name="attention_at_depth",
        engine=report.engine,
        gain=attention * 0.6,
        summary=f"Attention {verb} the weights at position {report.decode.last_position:,}.",
        evidence=f"attn_core takes {attention:.0%} of a token and grows with the context; matmuls take {weights:.0%}.",
        advice=f"Shorten the context, or compare --flash-attn {other} and another --cache-type with llmtop bench.",
    )
