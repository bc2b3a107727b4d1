"""Holds `llmtop tune` against a full grid: python -m scripts.tune_trials LLAMA_SERVER MODEL [--only NAME ...]

From each of three bad starts, it runs the real command, and then measures each combination of the values that tune may
choose from, once, with the same load. The start, tune's winner and the grid's leading cells are then measured apart, in
interleaved rounds. Last, it runs tune ten times from the best command for decode, and counts the gains that it claims.

The loads are sized for a model of about 135M parameters. Run it on an idle machine.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import msgspec

from llmtop.engine.bench.load.traffic import Level
from llmtop.engine.bench.tune.axes import Axis, Changes, Facts, micro_batch, slot_changes, thread_counts
from llmtop.engine.bench.tune.measuring import Goal, Meter
from llmtop.engine.bench.tune.server import TrialFailed, trial_server
from llmtop.engine.bench.tune.tuning_format import Tuning, described
from llmtop.engine.bench.tune.usage import Command, Usage
from llmtop.engine.machine.facts import default_threads

BUDGET_SECONDS = 60
SECONDS_FOR_A_CELL = 15
ROUNDS_APART = 7
FINALISTS = 4  # The cells with the best single values, among which further rounds choose the grid's best.
RUNS_FROM_THE_BEST = 10
DECODE = Goal("decode", Level(concurrency=1), requests=1, prompt_tokens=48, output_tokens=24)
PREFILL = Goal("prefill", Level(concurrency=1), requests=1, prompt_tokens=160, output_tokens=2)
THROUGHPUT = Goal("throughput", Level(concurrency=4), requests=4, prompt_tokens=48, output_tokens=24)


class Start(NamedTuple):
    """The flags that spoil a good command, and the load under which they hurt."""

    flags: Changes
    goal: Goal


STARTS = {
    "threads": Start({"-t": str(4 * default_threads())}, DECODE),
    "micro-batch": Start({"-ub": "2"}, PREFILL),
    "slots": Start({"-np": "1"}, THROUGHPUT),
}


def run_tune(command: Command, goal: Goal) -> tuple[Tuning, float]:
    """Run the real command, and give its result and its time on the clock."""
    load = ["--concurrency", goal.level.concurrency, "--prompt-tokens", goal.prompt_tokens, "-n", goal.output_tokens]
    options = ["--for", goal.objective, *load, "--budget", BUDGET_SECONDS, "--format", "json"]
    began_at = time.monotonic()
    output = subprocess.check_output([sys.executable, "-m", "llmtop", "tune", *map(str, options), "--", *command])
    return msgspec.json.decode(output, type=Tuning), time.monotonic() - began_at


def measure(usage: Usage, meter: Meter, command: Command) -> float:
    """Give a fresh server's value, or 0 if it fails."""
    deadline = time.monotonic() + SECONDS_FOR_A_CELL
    try:
        with trial_server(usage, command, deadline) as server:
            return meter.measure(server, deadline).value
    except TrialFailed as error:
        print(f"  {' '.join(command[3:])}: {error}", flush=True)
        return 0.0


def grid_of(usage: Usage, command: Command, goal: Goal) -> list[Changes]:
    """Cross threads, batch threads, flash attention, micro-batches and slots. No profile leaves an axis out.

    Micro-batches that act alike under this load count once, as they do in tune.
    """
    with trial_server(usage, command, time.monotonic() + SECONDS_FOR_A_CELL) as server:
        facts = Facts(usage, command, goal, server.props, report=None, has_gpu=False)
    threads = sorted({facts.threads, *thread_counts()} - {0})
    sizes = micro_batch(facts)
    slots = sorted({1, (facts.clients + 1) // 2, facts.clients})
    axes: list[list[Changes]] = [
        [{"-t": str(count)} for count in threads],
        [{"-tb": str(count)} for count in threads],
        [{"-fa": "on"}, {"-fa": "off"}],
        [{}, *(sizes.candidates if isinstance(sizes, Axis) else [])],
        [slot_changes(facts, count) for count in slots],
    ]
    return [{flag: value for part in cell for flag, value in part.items()} for cell in itertools.product(*axes)]


def measure_apart(usage: Usage, meter: Meter, commands: list[Command]) -> list[float]:
    """Give each command's median. The largest of a grid's single values is too high, so it is measured again too."""
    samples: dict[Command, list[float]] = {command: [] for command in commands}
    for _ in range(ROUNDS_APART):
        for command in random.sample(list(samples), len(samples)):
            samples[command].append(measure(usage, meter, command))
    return [statistics.median(samples[command]) for command in commands]


def hold_against_grid(name: str, usage: Usage, good: Command) -> Command:
    """Print one start's rows, and give the best command of its grid."""
    flags, goal = STARTS[name]
    start = usage.changed(good, flags)
    tuning, tune_s = run_tune(start, goal)
    low, high = tuning.gain.interval or (0, 0)
    claim = f"{tuning.gain.ratio:.2f}× ({low:.2f} to {high:.2f})" if tuning.verdict == "faster" else "no gain"
    print(f"{name}: from {described(flags)}, tune claims {claim} with {described(tuning.changes)}", flush=True)

    meter = Meter(goal._replace(output_tokens=tuning.output_tokens or goal.output_tokens))
    cells = grid_of(usage, start, goal)
    began_at = time.monotonic()
    ranked = sorted(cells, key=lambda cell: measure(usage, meter, usage.changed(start, cell)), reverse=True)
    grid_s = time.monotonic() - began_at
    times = f"tune took {tune_s:.0f} s with {len(tuning.trials)} trials, and the grid {grid_s:.0f} s with {len(cells)}"
    print(f"{name}: {times}: {tune_s / grid_s:.0%}", flush=True)

    finalists = ranked[:FINALISTS]
    commands = [usage.changed(start, changes) for changes in ({}, tuning.changes, *finalists)]
    of_start, of_winner, *of_finalists = measure_apart(usage, meter, commands)
    of_best = max(of_finalists)
    best_cell = finalists[of_finalists.index(of_best)]
    apart = f"the gain is {of_winner / of_start:.2f}×" if of_start else "the start fails"
    share = f"the winner has {of_winner / of_best:.0%} of the grid's best ({described(best_cell)})"
    print(f"{name}: measured apart, {apart}, and {share}", flush=True)
    return usage.changed(start, best_cell)


def count_false_gains(best: Command) -> None:
    """Run tune from a command that is already the best, and print how often it still claims a gain."""
    claimed = 0
    for number in range(1, RUNS_FROM_THE_BEST + 1):
        tuning, seconds = run_tune(best, DECODE)
        if tuning.verdict == "faster":
            claimed += 1
        print(f"best: run {number}, {seconds:.0f} s: {tuning.verdict} {described(tuning.changes)}", flush=True)
    print(f"best: {claimed} of {RUNS_FROM_THE_BEST} runs claimed a gain from {' '.join(best[3:])}")


def main() -> None:
    """Run the starts that were asked for, and then the count of false gains."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server")
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=[*STARTS, "best"], default=[*STARTS, "best"])
    arguments = parser.parse_args()
    usage = Usage([arguments.server])
    good = (arguments.server, "-m", arguments.model, "-c", "1024", "-np", "1", "-t", str(default_threads()))
    bests = {name: hold_against_grid(name, usage, good) for name in STARTS if name in arguments.only}
    if "best" in arguments.only:
        count_false_gains(bests.get("threads", good))  # That grid is the one for decode.


if __name__ == "__main__":
    main()
