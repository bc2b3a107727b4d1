"""Plants each cause of slowness on a real server, and counts how often llmtop names it.

python -m scripts.plant_causes LLAMA_SERVER MODEL --slow-server PATH --ollama PATH

The model should be small, such as SmolLM2 135M, and the machine otherwise idle. Paging needs root.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

from scripts.planting.bed import Bed, Materials
from scripts.planting.causes import CAUSES, Cause

LLMTOP = [sys.executable, "-m", "llmtop"]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def probe_variables() -> dict[str, str]:
    """Give the environment variables that put the probe into a server."""
    lines = subprocess.check_output([*LLMTOP, "run", "--print-env"], text=True).splitlines()
    return dict(line.split("=", 1) for line in lines)


def trial(bed: Bed, seconds: float, keep: Path | None) -> list[str]:
    """Attach once, and give the names of the findings in their order."""
    command = [*LLMTOP, "attach", str(bed.pid), "--duration", str(seconds), "--format", "json"]
    if keep:
        command += ["--record", str(keep)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
    findings = json.loads(result.stdout)["findings"]
    if bed.failures:
        raise SystemExit(f"The cause was not planted: {bed.failures[0]}")
    for finding in findings:
        print("  {name} ({gain:.2f}): {summary} {evidence} {advice}".format(**finding), file=sys.stderr)
    return [finding["name"] for finding in findings]


def is_diagnosed(cause: Cause, findings: list[str]) -> bool:
    """Tell whether the cause is among the first two findings. A healthy server must have none."""
    if cause.finding is None:
        return not findings
    return cause.finding in findings[:2]


def row_of(cause: Cause, trials: list[list[str]]) -> str:
    """Give the table's last three columns, from the findings of each trial."""
    right = [names for names in trials if is_diagnosed(cause, names)]
    others = Counter(name for names in trials for name in names if name != cause.finding)
    also = ", ".join(f"{name} ({count})" for name, count in others.most_common())
    return f"{cause.finding or 'none'} | {len(right)} of {len(trials)} | {also}"


@click.command(help=__doc__)
@click.argument("server", type=FILE)
@click.argument("model", type=FILE)
@click.option("--slow-server", type=FILE, help="A llama-server that was built without AVX.")
@click.option("--wide-model", type=FILE, help="A model with a large vocabulary, for the heavy sampler.")
@click.option("--ollama", type=FILE, help="The ollama program.")
@click.option("--trials", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seconds", type=click.FloatRange(1), default=5.0, show_default=True, help="The length of a trial.")
@click.option("--only", metavar="NAMES", help=f"Some of these, with commas between them: {', '.join(CAUSES)}.")
@click.option("--mode", type=click.Choice(["attach", "run"]), default="attach", help="With run, the probe is inside.")
@click.option("--keep", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder for recordings.")
def main(trials: int, seconds: float, only: str | None, mode: str, keep: Path | None, **given: Any) -> None:
    names = only.split(",") if only else list(CAUSES)
    if unknown := [name for name in names if name not in CAUSES]:
        raise click.UsageError(f"There is no cause {unknown[0]}. Choose from {', '.join(CAUSES)}.")
    variables = probe_variables() if mode == "run" else {}
    print("| planted | mode | finding | among the first two | also fired |\n|---|---|---|---|---|", flush=True)
    for name in names:
        cause = CAUSES[name]
        if given[cause.needs] is None:
            print(f"| {name} | {mode} | {cause.finding} | needs --{cause.needs.replace('_', '-')} | |")
            continue
        with Bed(Materials(**given), variables) as bed:
            cause.plant(bed)
            time.sleep(0.5)
            found = []
            for number in range(trials):
                recording = keep / f"{name}-{mode}-{number}.json" if keep else None
                found.append(trial(bed, seconds, recording))
        print(f"| {name} | {mode} | {row_of(cause, found)} |", flush=True)


if __name__ == "__main__":
    main()
