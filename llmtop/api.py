"""The public Python API."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

from engine.analysis.diff import Diff, compare
from engine.analysis.focus import parse_focus
from engine.analysis.gates import GATES, apply_gates
from engine.analysis.report import build_report
from engine.analysis.results import Report
from engine.errors import InputError
from engine.profiling.launch import measure
from engine.progress import Progress, silent
from engine.records.layout import is_recording
from engine.records.reader import read_recording
from engine.records.recording import Recording
from engine.settings import DEFAULT_DRIFT, DEFAULT_THRESHOLD, DEFAULT_TOKENS
from llmtop.requests import FilePath, Options, make_run_spec

__all__ = ["Diff", "Recording", "Report", "diff", "load", "profile"]


def read(path: FilePath, warn: Callable[[str], None]) -> Recording:
    recording = read_recording(Path(path).expanduser())
    for warning in recording.warnings:
        warn(warning)
    return recording


def steps_of(
    source: FilePath | Recording, options: Mapping[str, Any], progress: Progress, warn: Callable[[str], None]
) -> Recording:
    """Read a recording, or run a model."""
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(source, Recording) and not is_recording(Path(source).expanduser()):
        defaults = {"runs": 1, "tokens": None if "audio" in options else DEFAULT_TOKENS}
        return measure(make_run_spec(source, defaults | options), progress, warn)
    if options:
        flag = "--" + next(iter(options)).replace("_", "-").replace("flash-attention", "flash-attn")
        raise InputError(f"{flag} cannot change a recording. Leave it out, or give a model.")
    return source if isinstance(source, Recording) else read(source, warn)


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

    `assertions` maps the names of gates, such as "throughput" or "p99", to their limits; see `Report.passed`.
    """
    focus = parse_focus(focus)
    if unknown := (assertions or {}).keys() - GATES.keys():
        raise InputError(f"There is no gate '{min(unknown)}'. Choose from {', '.join(GATES)}.")
    report = build_report(steps_of(source, options, silent, warnings.warn), focus, slowest)
    apply_gates(report, assertions or {})
    return report


def diff(
    a: FilePath | Recording,
    b: FilePath | Recording,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    drift: float = DEFAULT_DRIFT,
) -> Diff:
    """Whether `b` is slower than `a`, and in which stage. `threshold` and `drift` are shares: 0.05 is 5%."""
    if not (threshold >= 0 and drift >= 0):
        raise InputError("The threshold and the drift are shares, such as 0.05. Give 0 or more.")
    first, second = (side if isinstance(side, Recording) else load(side) for side in (a, b))
    return compare(first, second, threshold, drift)
