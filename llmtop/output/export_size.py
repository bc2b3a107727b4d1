"""Keeps exports small: it cuts out the steps that were asked for, and warns of a huge trace."""

import math
from typing import TYPE_CHECKING

from llmtop.output.step_range import StepRange
from llmtop.tui.text import size

if TYPE_CHECKING:
    from llmtop.engine.analysis.report_format import Report
    from llmtop.engine.records.recording import Recording

HUGE_TRACE_BYTES = 100_000_000


def narrowed(recording: "Recording", steps: StepRange, focus: str) -> tuple["Report", "Recording"]:
    """Give the report and the recording of a range of steps."""
    from llmtop.engine.analysis.report import build_report
    from llmtop.engine.records.excerpt import excerpt

    part = excerpt(recording, steps.first, steps.last)
    return build_report(part, focus), part


def trace_warning(recording: "Recording", focus: str) -> str | None:
    """Say if a trace will lack passes. If it will be huge, say how large, and how many steps make one that is not."""
    from llmtop.exports.trace import estimate_bytes

    if recording.earlier.passes:
        latest = len(recording.steps)
        return f"This trace holds the latest {latest:,} passes. For all, use --record, and export from the recording."
    estimate = estimate_bytes(recording, focus)
    if estimate <= HUGE_TRACE_BYTES:
        return None
    steps = len(recording.steps)
    fitting = max(1, steps * HUGE_TRACE_BYTES // estimate)
    rounded = 10 ** int(math.log10(fitting))  # down to a power of ten
    return (
        f"This trace of {steps:,} steps will take about {size(estimate)}, which a viewer may not open. "
        f"For a part of a recording, use llmtop profile FILE --steps 1-{rounded}."
    )
