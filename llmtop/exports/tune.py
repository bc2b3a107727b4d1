"""The report of `tune`."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.bench.tune.tuning_format import Price, Trial, Tuning, described, in_its_unit
from llmtop.engine.common.quoting import command_line
from llmtop.engine.common.redaction import MASK
from llmtop.exports.document import Code, Document, Facts, Lines, Table
from llmtop.tui.text import figure, percent

NAME_OF_PRICE = {
    "cold_ttft_ms": "the first token of a cold prompt of {tokens:,} tokens",
    "tpot_ms": "a token of one request's decode",
    "peak_memory_mb": "peak memory",
}


def shown(tuning: Tuning, value: float | None, *, with_unit: bool = False) -> str:
    """Give a value in the objective's unit."""
    if not value:
        return figure(None)
    number, unit = in_its_unit(tuning.objective, value)
    return figure(number, unit) if with_unit else figure(number)


def price_in_words(tuning: Tuning, price: Price) -> tuple[str, str]:
    """Give what a price is of, and how it changes."""
    name = NAME_OF_PRICE[price.name].format(tokens=tuning.cold_prompt_tokens or 0)
    return name, f"from {figure(price.baseline)} to {figure(price.winner, 'ms' if '_ms' in price.name else 'MB')}"


def price_line(tuning: Tuning) -> str:
    worse = [" goes ".join(price_in_words(tuning, price)) for price in tuning.prices if price.is_worse]
    if not worse:
        return "Price: none was measured. A cold prompt, decode and peak memory are no worse."
    return f"Price: {', and '.join(worse)}."


def headline(tuning: Tuning) -> list[str]:
    """Give the verdict, and what must be known beside it."""
    gain = tuning.gain
    if tuning.verdict == "faster":
        subject = "the wait for an answer" if tuning.objective == "wait" else tuning.objective
        values = f"{shown(tuning, tuning.baseline.value)} to {shown(tuning, tuning.best.value, with_unit=True)}"
        times = f"{gain.ratio:.2f}× (99% interval {interval_text(gain.interval)})"
        lines = [f"Faster: {subject} goes from {values}, {times}.", price_line(tuning)]
    else:
        speed = f", at {shown(tuning, tuning.baseline.value, with_unit=True)}" if tuning.baseline.value else ""
        lines = [f"No change: nothing was proven faster than your command{speed}."]
    if any(MASK in word for word in tuning.best.command):
        lines.append(f"Put your own value in place of each {MASK} in the command.")
    return lines + tuning.notes


def trial_row(tuning: Tuning, trial: Trial, earlier: Sequence[Trial]) -> list[str]:
    """Give one row of the table of trials. The first trial is the user's own command."""
    is_first = not earlier
    name = "your command" if is_first else described(trial.changes) or "the best"
    if any(other.command == trial.command for other in earlier):
        name += ", again"
    outcome = trial.error or ("kept" if trial.was_kept and not is_first else "")
    if not trial.is_within_limits:
        outcome = f"{outcome} over the latency limit".lstrip()
    gave = percent(trial.ratio - 1, 0, "+") if trial.ratio and not is_first else ""
    return [name, shown(tuning, trial.value), gave, figure(trial.seconds), outcome]


def document(tuning: Tuning) -> Document:
    """Give the whole report."""
    trials = [trial_row(tuning, trial, tuning.trials[:number]) for number, trial in enumerate(tuning.trials)]
    _, unit = in_its_unit(tuning.objective, 1)
    proof = []
    if tuning.gain.baseline_samples:
        pairs = counted(len(tuning.gain.baseline_samples), "pair")
        proof = [
            ("method", f"{pairs} of fresh servers, in random order; only these give the gain"),
            ("your command", ", ".join(shown(tuning, value) for value in tuning.gain.baseline_samples) + f" {unit}"),
            ("the winner", ", ".join(shown(tuning, value) for value in tuning.gain.winner_samples) + f" {unit}"),
            ("answers", "the same, within rounding" if tuning.same_answers else "different"),
            *(price_in_words(tuning, price) for price in tuning.prices),
        ]
    return [
        Lines("", headline(tuning)),
        Code("Command", [command_line(tuning.best.command)]),
        Lines("Findings on your command", [finding.summary for finding in tuning.findings]),
        Table(
            f"Trials, in {tuning.seconds:.0f} s",
            ("<change", "wait, s" if unit == "s" else unit, "gave", "seconds", "<outcome"),
            trials,
        ),
        Facts("Proof", proof),
        Facts("Not searched", list(tuning.skipped.items())),
    ]


def csv_rows(tuning: Tuning) -> list[dict[str, Any]]:
    """Give a row for each trial."""
    return [asdict(trial) | {"command": command_line(trial.command)} for trial in tuning.trials]
