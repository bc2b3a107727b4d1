"""`llmtop.profile`, `llmtop.load` and `llmtop.diff` make, open and compare recordings."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Unpack

from llmtop.api.outcomes import Report
from llmtop.engine.analysis.diff import Diff, compare
from llmtop.engine.analysis.focus import parse_focus
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import DEFAULT_THRESHOLD
from llmtop.engine.records.recording import Recording
from llmtop.options.keywords import checked_gates
from llmtop.recordings import one_model_of, read, recording_of, refuse_served_model, reopen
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
    served_model: str | int | None = None,
    assertions: Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Report on a model, which is run in a process of its own, or on a recording.

    Args:
        source: A GGUF file, another name that the command line takes, a recording's path, or a `Recording`.
        focus: The stages to report: "all", "attn", "mlp", "matmul" or "embedding".
        slowest: How many of the slowest tokens to list.
        served_model: The name or id of the one model to report on, of a recording that has several.
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.
        **options: The long flags of `llmtop profile`, such as `tokens`, `threads` and `record`. A recording takes
            only `redact`, and with it `record`, which writes a redacted copy.
    """
    focus = parse_focus(focus)
    checked_gates(assertions)
    run = parse_run_options(options)
    if isinstance(source, Recording):
        recording = reopen(source, run, warnings.warn)
    else:
        refuse_served_model(source, served_model)
        recording = recording_of(source, run, silent, warnings.warn)
    recording = one_model_of(recording, served_model)
    report = build_report(recording, focus, slowest)
    apply_gates(report, assertions or {})
    return Report.of(report, recording)


def diff(
    a: FilePath | Recording,
    b: FilePath | Recording,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    drift: float | None = None,
    served_model: str | int | Sequence[str | int] | None = None,
) -> Diff:
    """Say whether `b` is slower than `a`, and in which stage. `threshold` and `drift` are shares: 0.05 is 5%.

    The result's `outcome` is "passed", "failed" or "undecided". `drift` is the most that the machine's speed drifted
    beyond what the recordings measured. Recordings that measured none can pass only if it is given.

    Of recordings with several models, `served_model` is the name or id of one, or a pair with one for each side.
    """
    if not (threshold >= 0 and (drift is None or drift >= 0)):
        raise InputError("The threshold and the drift are shares, such as 0.05. Give 0 or more.")
    names = [served_model] if served_model is None or isinstance(served_model, str | int) else list(served_model)
    if len(names) not in (1, 2):
        raise InputError("served_model takes one name, or one for each of the two recordings.")
    first, second = (side if isinstance(side, Recording) else load(side) for side in (a, b))
    return compare(one_model_of(first, names[0]), one_model_of(second, names[-1]), threshold, drift)
