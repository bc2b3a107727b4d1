"""The report of `tune`."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.bench.tune.tuning_format import Trial, Tuning, described
from llmtop.engine.common.quoting import command_line
from llmtop.engine.common.redaction import MASK
from llmtop.exports.document import Code, Document, Facts, Lines, Table
from llmtop.tui.text import figure, percent


def headline(tuning: Tuning) -> list[str]:
    """Give the verdict, and what must be known beside it."""
    gain = tuning.gain
    if tuning.verdict == "faster":
        speeds = f"{figure(tuning.baseline.value)} to {figure(tuning.best.value, 'tok/s')}"
        times = f"{gain.ratio:.2f}× (99% interval {interval_text(gain.interval)})"
        lines = [f"Faster: {tuning.objective} goes from {speeds}, {times}."]
    else:
        speed = f", at {figure(tuning.baseline.value, 'tok/s')}" if tuning.baseline.value else ""
        lines = [f"No change: nothing was proven faster than your command{speed}."]
    if any(MASK in word for word in tuning.best.command):
        lines.append(f"Put your own value in place of each {MASK} in the command.")
    return lines + tuning.notes


def trial_row(trial: Trial, earlier: Sequence[Trial]) -> list[str]:
    """Give one row of the table of trials. The first trial is the user's own command."""
    is_first = not earlier
    name = "your command" if is_first else described(trial.changes) or "the best"
    if any(other.command == trial.command for other in earlier):
        name += ", again"
    outcome = trial.error or ("kept" if trial.was_kept and not is_first else "")
    if not trial.is_within_limits:
        outcome = f"{outcome} over the latency limit".lstrip()
    gave = percent(trial.ratio - 1, 0, "+") if trial.ratio and not is_first else ""
    return [name, figure(trial.value), gave, figure(trial.seconds), outcome]


def document(tuning: Tuning) -> Document:
    """Give the whole report."""
    trials = [trial_row(trial, tuning.trials[:number]) for number, trial in enumerate(tuning.trials)]
    proof = []
    if tuning.gain.baseline_samples:
        pairs = counted(len(tuning.gain.baseline_samples), "pair")
        proof = [
            ("method", f"{pairs} of fresh servers, in random order; only these give the gain"),
            ("your command", ", ".join(figure(value) for value in tuning.gain.baseline_samples) + " tok/s"),
            ("the winner", ", ".join(figure(value) for value in tuning.gain.winner_samples) + " tok/s"),
            ("answers", "the same, within rounding" if tuning.same_answers else "different"),
        ]
    return [
        Lines("", headline(tuning)),
        Code("Command", [command_line(tuning.best.command)]),
        Lines("Findings on your command", [finding.summary for finding in tuning.findings]),
        Table(f"Trials, in {tuning.seconds:.0f} s", ("<change", "tok/s", "gave", "seconds", "<outcome"), trials),
        Facts("Proof", proof),
        Facts("Not searched", list(tuning.skipped.items())),
    ]


def csv_rows(tuning: Tuning) -> list[dict[str, Any]]:
    """Give a row for each trial."""
    return [asdict(trial) | {"command": command_line(trial.command)} for trial in tuning.trials]
