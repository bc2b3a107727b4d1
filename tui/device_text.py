"""Words about devices, which the dashboard and the reports share."""

from collections.abc import Iterable

from llmtop.engine.analysis.report_format import Device, Stamping, Stepping
from llmtop.engine.analysis.wording import counted
from llmtop.tui.text import figure, percent


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers in order, with consecutive ones as a range, as in 0–3, 7."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def holdings(device: Device) -> str:
    """Say which parts of the model lie on a device."""
    parts = []
    if device.embedding_mb:
        parts.append("embedding")
    if device.layers:
        noun = "layers" if len(device.layers) > 1 else "layer"
        parts.append(f"{noun} {ranges(device.layers)}")
    if device.expert_layers:
        parts.append(f"experts {ranges(device.expert_layers)}")
    if device.has_head:
        parts.append("head")
    return ", ".join(parts)


def stepping_cost(stepping: Stepping) -> str:
    """Say how many passes were stepped through, and what that cost."""
    words = counted(stepping.passes, "stepped pass", "stepped passes")
    if stepping.times_slower is not None:
        words += f" at {figure(stepping.times_slower)}× the usual time"
    if stepping.share_of_time is not None:
        words += f" added {percent(stepping.share_of_time, 1)} of the time"
    return f"{words}; speeds leave out {stepping.disturbed_passes:,}"


def stamping_cost(stamping: Stamping) -> str:
    """Say in how many passes a device timed its own kernels, and what that cost."""
    words = f"The device timed its kernels in {counted(stamping.passes, 'pass', 'passes')}"
    if stamping.share_of_time is None:
        return f"{words}, too few to tell what that costs."
    return f"{words}, which added {percent(stamping.share_of_time, 1)} to the time of decoding."
