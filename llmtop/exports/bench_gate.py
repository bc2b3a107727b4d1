"""Puts the verdict of a gate into words, for models and for servers alike."""

from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.benchmark_format import Benchmark, Gate, is_speech
from llmtop.engine.bench.interval_text import TOO_WIDE, interval_text
from llmtop.exports.document import Facts
from llmtop.tui.text import percent


def gates_by_phase(benchmark: Benchmark, gate: Gate) -> dict[str, Gate]:
    """Returns the main gate, and the one on prefill if there is one, under the names of their phases."""
    main_phase = "transcription" if is_speech(benchmark.results) else "decode"
    gates = {main_phase: gate}
    if benchmark.prefill_gate:
        gates["prefill"] = benchmark.prefill_gate
    return gates


def detectable_slowdown(gate: Gate) -> str:
    """Says how large a slowdown had to be to fail the gate."""
    change = gate.smallest_detectable_change
    if change is None or interval_text(gate.interval) == TOO_WIDE:
        return "none, with so few runs"
    is_rounded_to_threshold = change > gate.threshold and percent(change) == percent(gate.threshold)
    return f"just over {gate.threshold * 100:g}%" if is_rounded_to_threshold else percent(change)


def failures_in_words(benchmark: Benchmark) -> str:
    """Says what B did to fail the gate by its requests."""
    if any(row.failed for row in benchmark.results if row.server == "A"):
        return "failed more requests than A"
    return "failed requests where A failed none"


def gate_line(benchmark: Benchmark, gate: Gate) -> str:
    """Says whether B passed, or whether the gate could not tell, and how large a slowdown had to be to show."""
    gates = gates_by_phase(benchmark, gate)
    slower = [phase for phase, its_gate in gates.items() if its_gate.verdict == "slower"]
    too_noisy = [phase for phase, its_gate in gates.items() if not its_gate.rules_out_a_slowdown]
    causes = []
    if benchmark.failed_requests:
        causes.append(failures_in_words(benchmark))
    if slower:
        causes.append(f"is slower in {', '.join(slower)}")

    limits = ", ".join(f"{phase} {detectable_slowdown(its_gate)}" for phase, its_gate in gates.items())
    sensitivity = f"Smallest detectable slowdown: {limits}."
    if causes:
        return f"Gate failed: B {', and '.join(causes)}. {sensitivity}"
    if not too_noisy:
        return f"Gate passed. {sensitivity}"
    unseen = f"a {gate.threshold * 100:g}% slowdown in {' or '.join(too_noisy)}"
    return f"Gate undecided: the noise could hide {unseen}. Raise --runs or --budget. {sensitivity}"


def gate_facts(title: str, gate: Gate) -> Facts:
    """Returns the gate's verdict, and what it rests on."""
    return Facts(
        title,
        [
            ("verdict", gate.verdict),
            ("B ÷ A", f"{gate.ratio:.3f} of the time; 99% interval {interval_text(gate.interval, decimals=3)}"),
            ("method", f"{counted(gate.pairs, 'pair')} of {gate.method}; threshold {gate.threshold * 100:g}%"),
        ],
    )


def gate_answer(gate: Gate) -> str:
    """Says in one sentence how B compares with A."""
    ends = interval_text(gate.interval, decimals=3)
    return f"B takes {gate.ratio:.3f}× the time of A (99% interval {ends}): {gate.verdict}."


def gate_summary(benchmark: Benchmark, gate: Gate) -> Facts:
    """Returns what the report of a gate begins with."""
    pairs = [("requests", f"B {failures_in_words(benchmark)}.")] if benchmark.failed_requests else []
    pairs += [(phase, gate_answer(its_gate)) for phase, its_gate in gates_by_phase(benchmark, gate).items()]
    return Facts("", pairs)
