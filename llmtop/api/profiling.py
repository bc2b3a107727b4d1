"""`llmtop.profile`, `llmtop.load` and `llmtop.diff` make, open and compare recordings."""

import warnings
from collections.abc import Mapping
from typing import Unpack

from engine.analysis.diff import Diff, compare
from engine.analysis.focus import parse_focus
from engine.analysis.gates import apply_gates
from engine.analysis.report import build_report
from engine.errors import InputError
from engine.progress import silent
from engine.records.recording import Recording
from engine.settings import DEFAULT_DRIFT, DEFAULT_THRESHOLD
from llmtop.api.arguments import check_assertions
from llmtop.api.report import Report
from llmtop.operations.recordings import read, recording_of, reopen
from llmtop.requests import FilePath, Options, parse_run_options

__all__ = ["Diff", "Recording", "Report", "diff", "load", "profile"]


def load(path: FilePath) -> Recording:
    """Open a recording: its `header` and its `steps`. One that was cut short opens with a warning."""
    return read(path, warnings.warn)


def profile(
    source: FilePath | Recording,
    *,
    focus: str = "all",
    slowest: int = 0,
    assertions: Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Report on a model, which is run in a process of its own, or on a recording.

    Args:
        source: A GGUF file, another name that the command line takes, a recording's path, or a `Recording`.
        focus: The stages to report: "all", "attn", "mlp", "matmul" or "embedding".
        slowest: How many of the slowest tokens to list.
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.
        **options: The long flags of `llmtop profile`, such as `tokens`, `threads` and `record`. A recording takes
            only `redact`, and with it `record`, which writes a redacted copy.
    """
    focus = parse_focus(focus)
    check_assertions(assertions)
    run = parse_run_options(options)
    if isinstance(source, Recording):
        recording = reopen(source, run, warnings.warn)
    else:
        recording = recording_of(source, run, silent, warnings.warn)
    report = build_report(recording, focus, slowest)
    apply_gates(report, assertions or {})
    return Report.of(report, recording)


def diff(
    a: FilePath | Recording,
    b: FilePath | Recording,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    drift: float = DEFAULT_DRIFT,
) -> Diff:
    """Say whether `b` is slower than `a`, and in which stage. `threshold` and `drift` are shares: 0.05 is 5%."""
    if not (threshold >= 0 and drift >= 0):
        raise InputError("The threshold and the drift are shares, such as 0.05. Give 0 or more.")
    first, second = (side if isinstance(side, Recording) else load(side) for side in (a, b))
    return compare(first, second, threshold, drift)
