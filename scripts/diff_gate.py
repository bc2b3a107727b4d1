"""Counts what `diff --fail-on-regression 5` decides: python -m scripts.diff_gate FOLDER [MODEL]

With a model, it first records a chain of unchanged profiles into FOLDER, with a slowed one after each. Without one, it
judges the recordings that are there. Each unchanged profile is compared with the slowed one after it, and with the next
unchanged one. Run it on an idle machine.

The slowdown is real: --delay wastes 15% of a token's time. That happens in one stage, whose share would give it away.
So the slowed profiles record no stage times, and only the verdict on whole phases can catch them.
"""

import statistics
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

import llmtop
from llmtop.engine.analysis.diff import Diff

SLOWDOWN = 0.15
THRESHOLD = 0.05


def record(folder: Path, model: str, pairs: int, **options: Any) -> None:
    """Record the chain. Each delay is a share of the median time that a token has taken so far."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.json")):
        raise click.UsageError(f"{folder} already holds recordings. Give a new folder, or no model.")
    token_ms = []
    for number in range(pairs + 1):
        report = llmtop.profile(model, record=folder / f"same-{number:02}.json", **options)
        token_ms.append(report.decode.latency_ms.mean or 0)
        if number < pairs:
            delay = ("ffn_up", SLOWDOWN * statistics.median(token_ms))
            llmtop.profile(model, record=folder / f"slow-{number:02}.json", delay=delay, trace_every=0, **options)


def describe(diff: Diff) -> str:
    """Give a comparison in one line."""
    phases = [f"{phase.name} {phase.ratio:.3f} (at most {phase.most_ratio or 0:.3f})" for phase in diff.phase_changes]
    drift = f"{diff.measured_drift:.3f}" if diff.measured_drift else "not measured"
    return f"{diff.outcome:9}  drift {drift}  {'  '.join(phases)}"


def judge(title: str, pairs: list[tuple[Path, Path]]) -> str:
    """Print each pair's comparison, and give the counts of the outcomes."""
    outcomes: Counter[str] = Counter()
    for a, b in pairs:
        diff = llmtop.diff(a, b, threshold=THRESHOLD)
        outcomes[diff.outcome] += 1
        print(f"{a.stem} {b.stem}  {describe(diff)}")
    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("failed", "undecided", "passed"))
    return f"Of {len(pairs)} {title}: {counts}"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("model", required=False)
@click.option("--pairs", default=20, show_default=True)
@click.option("--runs", default=20, show_default=True)
@click.option("-n", "--tokens", default=8, show_default=True)
@click.option("-t", "--threads", type=int)
def main(folder: Path, model: str | None, pairs: int, **options: Any) -> None:
    if model:
        record(folder, model, pairs, **options)
    same = sorted(folder.glob("same-*.json"))
    slow = sorted(folder.glob("slow-*.json"))
    slowed = judge(f"slowdowns of {SLOWDOWN:.0%}", list(zip(same, slow, strict=False)))
    identical = judge("identical pairs", list(pairwise(same)))
    print(f"{slowed}\n{identical}")


if __name__ == "__main__":
    main()
