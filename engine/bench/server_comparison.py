"""Compares the servers of a load test with each other: ratios, leaders, and the gate."""

from collections.abc import Sequence

from engine.analysis.intervals import TimeRatio
from engine.bench.leaders import find_leader
from engine.bench.paired import gate, paired_ratio
from engine.bench.results import Benchmark, Gate, Leader, Phase
from engine.bench.server_cells import ServerCell, Speed, decode_speed, first_token_speed, output_speed, speeds_by_round

SPEED_OF_PHASE: dict[Phase, Speed] = {"decode": decode_speed, "prefill": first_token_speed}


def grouped_by_load(cells: Sequence[ServerCell]) -> list[list[ServerCell]]:
    """Give the cells of each load, one for each server in the order of their letters."""
    loads = dict.fromkeys(cell.load for cell in cells)
    return [[cell for cell in cells if cell.load == load] for load in loads]


def speed_ratio(above: ServerCell, below: ServerCell, speed: Speed) -> TimeRatio | None:
    """Give one cell's speed ÷ another's, with each round as a pair."""
    return paired_ratio(speeds_by_round(speed, above.whole_rounds), speeds_by_round(speed, below.whole_rounds))


def server_leaders(cells: Sequence[ServerCell]) -> list[Leader]:
    """Find the server with the best TPOT, and the one with the best TTFT, under each load."""
    found = []
    for load in dict.fromkeys(cell.load for cell in cells):
        rivals = {place: cell for place, cell in enumerate(cells) if cell.load == load}
        for phase, speed in SPEED_OF_PHASE.items():
            speeds = {place: speeds_by_round(speed, cell.whole_rounds) for place, cell in rivals.items()}
            if leader := find_leader(phase, speeds):
                found.append(leader)
    return found


def worst_gate(pairs: list[list[ServerCell]], speed: Speed, threshold: float) -> Gate | None:
    """Judge B against A at each load, and give the verdict that is worst for B."""
    gates = []
    for a, b in pairs:
        if time_ratio := speed_ratio(a, b, speed):
            rounds = min(len(a.whole_rounds), len(b.whole_rounds))
            gates.append(gate(time_ratio, threshold, "rounds of requests", rounds))
    failed = [each for each in gates if each.verdict == "slower"]
    return max(failed or gates, key=lambda each: each.ratio, default=None)


def has_failed(cell: ServerCell) -> bool:
    """Tell whether any request of a cell failed."""
    return any(exchange.failure for exchange in cell.exchanges)


def judge(benchmark: Benchmark, pairs: list[list[ServerCell]], threshold: float) -> None:
    """Fill in the gate. B fails if it decodes slower or answers later at any load, or alone fails requests."""
    # Answers of one token have no TPOT, so throughput stands in for it.
    benchmark.gate = worst_gate(pairs, decode_speed, threshold) or worst_gate(pairs, output_speed, threshold)
    benchmark.prefill_gate = worst_gate(pairs, first_token_speed, threshold)
    if benchmark.gate is None:
        return
    benchmark.failed_requests = any(has_failed(b) and not has_failed(a) for a, b in pairs)
    is_prefill_slower = benchmark.prefill_gate is not None and benchmark.prefill_gate.verdict == "slower"
    benchmark.verdict = "slower" if is_prefill_slower or benchmark.failed_requests else benchmark.gate.verdict
