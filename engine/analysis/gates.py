"""Assertions for CI. A figure that was not measured fails, and so does a model whose logits are not finite."""

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # the command line reads GATES for its help, and must start quickly
    from llmtop.engine.analysis.report_format import Report


class Gate(NamedTuple):
    """A figure of the report that an --assert-* option can limit. No other figure ever stands in for it."""

    figure: str
    comparison: Literal[">=", "<="]
    unit: str
    meaning: str


GATES = {
    "throughput": Gate("overall.decode_tok_s", ">=", "tok/s", "decode speed"),
    "prefill": Gate("overall.prefill_tok_s", ">=", "tok/s", "prefill speed"),
    "output": Gate("serving.output_tok_s", ">=", "tok/s", "output speed of a server, prompts included"),
    "p50": Gate("overall.itl_ms.p50", "<=", "ms", "median time between tokens"),
    "p99": Gate("overall.itl_ms.p99", "<=", "ms", "99th percentile of the time between tokens"),
    "tpot": Gate("serving.tpot_ms.mean", "<=", "ms", "mean time per output token of a server's requests"),
    "ttft": Gate("ttft_ms", "<=", "ms", "mean time to first token"),
    "memory": Gate("memory.peak_rss_mb", "<=", "MB", "peak RSS"),
    "rtf": Gate("rtf", "<=", "ratio", "real-time factor of speech"),
}


def apply_gates(report: "Report", limits: Mapping[str, float]) -> None:
    """Add an assertion to the report for each limit, and set `report.passed`."""
    from llmtop.engine.analysis.report_format import Assertion

    for name, expected in limits.items():
        gate = GATES[name]
        actual = attrgetter(gate.figure)(report)
        passed = actual is not None and (actual >= expected if gate.comparison == ">=" else actual <= expected)
        report.assertions.append(
            Assertion(
                name=name, comparison=gate.comparison, expected=expected, actual=actual, unit=gate.unit, passed=passed
            )
        )
    if limits and report.not_finite:
        steps = report.not_finite_steps
        report.assertions.append(
            Assertion(name="not_finite", comparison="<=", expected=0, actual=steps, unit="steps", passed=False)
        )
    if report.passes.dropped and set(limits) - {"memory"}:  # The slow passes may be among them.
        dropped = report.passes.dropped
        report.assertions.append(
            Assertion(name="dropped", comparison="<=", expected=0, actual=dropped, unit="passes", passed=False)
        )
    report.passed = all(assertion.passed for assertion in report.assertions)
