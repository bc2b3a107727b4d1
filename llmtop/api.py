"""The public Python API."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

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
from llmtop.requests import FilePath, Options, RunOptions, parse_run_options

__all__ = ["Diff", "Recording", "Report", "diff", "load", "profile"]


def read(path: FilePath, warn: Callable[[str], None]) -> Recording:
    """Open a recording, and pass what is wrong with it to `warn`."""
    recording = read_recording(Path(path).expanduser())
    for warning in recording.warnings:
        warn(warning)
    return recording


def recording_of(
    source: FilePath | Recording, run: RunOptions, progress: Progress, warn: Callable[[str], None]
) -> Recording:
    """Read a recording, or make one by running a model."""
    if isinstance(source, Recording):
        run.refuse_for_recording()
        return source
    if is_recording(Path(source).expanduser()):
        run.refuse_for_recording()
        return read(source, warn)
    # A report needs a load that ends. Speech ends with its audio.
    load = replace(run.load, runs=run.load.runs or 1)
    if load.tokens is None and load.audio is None:
        load = replace(load, tokens=DEFAULT_TOKENS)
    return measure(run.with_load(load).spec(source), progress, warn)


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
    recording = recording_of(source, parse_run_options(options), silent, warnings.warn)
    report = build_report(recording, focus, slowest)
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
