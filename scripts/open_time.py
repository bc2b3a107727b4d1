"""Times the opening of a long recording: python -m scripts.open_time SHORT.json [STEPS] [ROUNDS]

Make the short one with `llmtop profile demo --record SHORT.json`. Its decode steps are repeated up to 100,000,
in a temporary file. Each way of opening runs in a fresh process, so its time includes Python's start and the imports.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.records.reader import read_recording
from llmtop.engine.records.steps import of_phase
from llmtop.engine.records.writer import Recorder

DEFAULT_STEPS = 100_000
DEFAULT_ROUNDS = 5
BYTES_IN_MAXRSS = 1 if sys.platform == "darwin" else 1024

# What the dashboard does before it draws a replay's last moment.
REPLAY_TO_THE_END = """
import sys, llmtop
from llmtop.tui.sources import Replay
replay = Replay(llmtop.load(sys.argv[1]), 1.0)
replay.to_end()
"""
# Python's arguments for each way of opening. The recording's path comes after them.
WAYS = {
    "llmtop.load": ["-c", "import sys, llmtop; llmtop.load(sys.argv[1])"],
    "llmtop profile": ["-m", "llmtop", "profile"],
    "llmtop replay, without drawing": ["-c", REPLAY_TO_THE_END],
}


class Cost(NamedTuple):
    """What one process took."""

    wall_s: float
    processor_s: float
    peak_mb: float


def lengthen(short: Path, long: Path, steps: int) -> None:
    """Write a recording whose one run goes on for that many decode steps."""
    recording = read_recording(short)
    decode = of_phase(recording.steps, "decode")
    if not decode:
        sys.exit(f"{short} has no decode steps. Make one with: llmtop profile demo --record {short}")
    first = decode[0]
    recorder = Recorder(long, recording.header)
    for step in recording.steps:
        if step is first:
            break
        recorder.add(step)
    start_ns = first.start_ns
    for position, step in enumerate(islice(cycle(decode), steps), first.position):
        recorder.add(replace(step, run=first.run, position=position, start_ns=start_ns))
        start_ns += step.wall_ns
    recorder.close()


def cost_of(arguments: list[str]) -> Cost:
    """Run Python with some arguments, and measure it."""
    start = perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall_s = perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"The opening failed with the exit code {process.returncode}.")
    return Cost(wall_s, processor_s=usage.ru_utime + usage.ru_stime, peak_mb=usage.ru_maxrss * BYTES_IN_MAXRSS / 1e6)


def main(short: str, steps: str = str(DEFAULT_STEPS), rounds: str = str(DEFAULT_ROUNDS)) -> None:
    """Make the long recording, and print the median cost of each way of opening it."""
    costs: dict[str, list[Cost]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        long = Path(folder) / "long.json"
        lengthen(Path(short), long, int(steps))
        print(f"{int(steps):,} decode steps, {long.stat().st_size / 1e6:,.0f} MB; medians of {rounds} rounds")
        for _ in range(int(rounds)):
            for way, arguments in WAYS.items():
                costs[way].append(cost_of([*arguments, str(long)]))
    for way, measured in costs.items():
        median = Cost(*map(statistics.median, zip(*measured, strict=True)))
        print(f"{way}: {median.wall_s:.2f} s, {median.processor_s:.2f} s of processor time, {median.peak_mb:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
