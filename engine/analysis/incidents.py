"""Finds the stretches of time in which a server was much slower than at other times for the same kind of work."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from llmtop.engine.records.readings import Pace, Reading
from llmtop.engine.records.sums import SlowStretch

SLOWDOWN = 2.0  # from which a reading is slow
SHORTEST_NS = 3_000_000_000
LONGEST_BREAK_NS = 3_000_000_000  # without decode, that a stretch may have inside
USUAL_NS = 2_000_000_000  # The usual time of a pass is one that held for at least so long.
SHALLOW_POSITIONS = 1024  # Depths are alike below it, and above it within a factor of two.


def kind_of_work(reading: Reading, pace: Pace) -> Hashable:
    requests = round(pace.tokens / pace.passes)
    return reading.model, requests.bit_length(), (pace.position // SHALLOW_POSITIONS).bit_length()


def usual_pass_ns(paces: Sequence[Pace]) -> float:
    """Give the time of a pass in the quickest quarter of all passes."""
    passes_left = sum(pace.passes for pace in paces) / 4
    ns_left = USUAL_NS
    for pace in sorted(paces, key=lambda pace: pace.decode_ns / pace.passes):
        passes_left -= pace.passes
        ns_left -= pace.decode_ns
        if passes_left <= 0 and ns_left <= 0:
            break
    return pace.decode_ns / pace.passes


def start_of(reading: Reading, pace: Pace) -> int:
    """A pass counts to the reading in which it ends, so a long one began before that reading's own time."""
    return max(0, reading.at_ns - max(reading.since_ns, pace.decode_ns))


def slow_stretches(readings: Sequence[Reading]) -> list[SlowStretch]:
    """List the incidents in the order of time."""
    paced = [(reading, reading.pace) for reading in readings if reading.pace and reading.pace.passes]
    by_kind = defaultdict(list)
    for reading, pace in paced:
        by_kind[kind_of_work(reading, pace)].append(pace)
    usual = {kind: usual_pass_ns(paces) for kind, paces in by_kind.items()}

    runs: list[list[tuple[Reading, Pace, float]]] = [[]]
    for reading, pace in paced:
        expected_ns = pace.passes * usual[kind_of_work(reading, pace)]
        is_slow = pace.decode_ns >= SLOWDOWN * expected_ns > 0
        if runs[-1] and (not is_slow or start_of(reading, pace) - runs[-1][-1][0].at_ns > LONGEST_BREAK_NS):
            runs.append([])
        if is_slow:
            runs[-1].append((reading, pace, expected_ns))

    stretches = []
    for run in runs:
        taken_ns = sum(pace.decode_ns for _, pace, _ in run)
        if taken_ns >= SHORTEST_NS:
            own = [reading for reading, _, _ in run]
            slowdown = taken_ns / sum(expected_ns for _, _, expected_ns in run)
            lost_ns = sum((pace.decode_ns - expected_ns) * pace.tokens / pace.passes for _, pace, expected_ns in run)
            stretches.append(SlowStretch(start_of(*run[0][:2]), own[-1].at_ns, slowdown, lost_ns / 1e9, own))
    return stretches
