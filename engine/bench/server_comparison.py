"""Compares the servers of a load test with each other: ratios, leaders, and the gate."""

import math
from collections.abc import Sequence

from llmtop.engine.analysis.intervals import TimeRatio
from llmtop.engine.bench.benchmark_format import Benchmark, Gate, Leader, Phase
from llmtop.engine.bench.experiment import Experiment, is_decided
from llmtop.engine.bench.gate import gate
from llmtop.engine.bench.leaders import find_leader
from llmtop.engine.bench.server_cells import ServerCell, Speed, decode_speed, first_token_speed, speeds_by_round

SPEED_OF_PHASE: dict[Phase, Speed] = {"decode": decode_speed, "prefill": first_token_speed}
RISK = 0.01  # of blaming B for more failures, when both servers fail equally often


def grouped_by_load(cells: Sequence[ServerCell]) -> list[list[ServerCell]]:
    """Give the cells of each load, one for each server in the order of their letters."""
    loads = dict.fromkeys(cell.load for cell in cells)
    return [[cell for cell in cells if cell.load == load] for load in loads]


def speed_ratio(above: ServerCell, below: ServerCell, speed: Speed, experiment: Experiment) -> TimeRatio | None:
    """Give one cell's speed ÷ another's, with each round as a pair."""
    return experiment.ratio(speeds_by_round(speed, above.whole_rounds), speeds_by_round(speed, below.whole_rounds))


def is_gate_decided(cells: Sequence[ServerCell], experiment: Experiment, threshold: float) -> bool:
    """Tell whether more rounds would change no verdict of the gate."""
    return all(
        is_decided(speed_ratio(a, b, speed, experiment), threshold)
        for a, b in grouped_by_load(cells)
        for speed in SPEED_OF_PHASE.values()
    )


def server_leaders(cells: Sequence[ServerCell], experiment: Experiment) -> list[Leader]:
    """Find the server with the best TPOT, and the one with the best TTFT, under each load."""
    found = []
    for load in dict.fromkeys(cell.load for cell in cells):
        rivals = {place: cell for place, cell in enumerate(cells) if cell.load == load}
        for phase, speed in SPEED_OF_PHASE.items():
            speeds = {place: speeds_by_round(speed, cell.whole_rounds) for place, cell in rivals.items()}
            if leader := find_leader(phase, speeds, experiment):
                found.append(leader)
    return found


def worst_gate(pairs: list[list[ServerCell]], speed: Speed, experiment: Experiment, threshold: float) -> Gate | None:
    """Judge B against A at each load, and give the verdict that is worst for B, or None if a load lacks the figure."""
    gates = []
    for a, b in pairs:
        time_ratio = speed_ratio(a, b, speed, experiment)
        if time_ratio is None:
            return None
        rounds = min(len(a.whole_rounds), len(b.whole_rounds))
        gates.append(gate(time_ratio, threshold, "rounds of requests", rounds))
    failed = [each for each in gates if each.verdict == "slower"]
    undecided = [each for each in gates if not each.rules_out_a_slowdown]
    return max(failed or undecided or gates, key=lambda each: each.ratio, default=None)


def failures_of(cell: ServerCell) -> int:
    """Count a cell's requests that failed."""
    return len([exchange for exchange in cell.exchanges if exchange.failure])


def fails_more(b: ServerCell, a: ServerCell) -> bool:
    """Tell whether B fails requests where A fails none, or more of them than chance explains (Fisher's exact test)."""
    if not failures_of(a):
        return failures_of(b) > 0
    failures = failures_of(a) + failures_of(b)
    sent_to_a = len(a.exchanges)
    sent_to_b = len(b.exchanges)
    as_bad_for_b = sum(
        math.comb(sent_to_a, of_a) * math.comb(sent_to_b, failures - of_a) for of_a in range(failures_of(a) + 1)
    )
    return as_bad_for_b / math.comb(sent_to_a + sent_to_b, failures) < RISK


def judge(benchmark: Benchmark, pairs: list[list[ServerCell]], experiment: Experiment, threshold: float) -> None:
    """Fill in the gate. B fails if it decodes slower or answers later at any load, or fails more requests.

    Speeds are not judged if one is missing, or if only B cut its prompts, and so did less work.
    """
    benchmark.failed_requests = any(fails_more(b, a) for a, b in pairs)
    decode = worst_gate(pairs, decode_speed, experiment, threshold)
    prefill = worst_gate(pairs, first_token_speed, experiment, threshold)
    did_less_work = any(b.has_cut_prompts and not a.has_cut_prompts for a, b in pairs)
    benchmark.judge(decode if prefill and not did_less_work else None, prefill)
