"""Assertions for CI. A figure that was not measured fails, and so does a model whose logits are not finite."""

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # the command line reads GATES for its help, and must start quickly
    from engine.analysis.results import Report


class Gate(NamedTuple):
    """A figure of the report that an --assert-* option can limit.

    Of `figures`, the first that was measured counts. On a busy server every pass may be mixed, and of a server that is
    seen from outside only the requests are known.
    """

    figures: tuple[str, ...]
    comparison: Literal[">=", "<="]
    unit: str
    meaning: str


def token_latency(rank: str) -> tuple[str, ...]:
    """A server's gaps between tokens come first, since they hold the waits for other requests' prompts."""
    return f"serving.itl_ms.{rank}", f"decode.latency_ms.{rank}", f"serving.tpot_ms.{rank}"


GATES = {
    "throughput": Gate(("decode.tok_s", "mixed.generated_tok_s", "outside_tok_s"), ">=", "tok/s", "decode speed"),
    "prefill": Gate(("prefill.tok_s", "mixed.prompt_tok_s"), ">=", "tok/s", "prefill speed"),
    "p50": Gate(token_latency("p50"), "<=", "ms", "median token latency"),
    "p99": Gate(token_latency("p99"), "<=", "ms", "99th percentile of token latency"),
    "ttft": Gate(("ttft_ms",), "<=", "ms", "time to first token"),
    "memory": Gate(("memory.peak_rss_mb",), "<=", "MB", "peak RSS"),
    "rtf": Gate(("rtf",), "<=", "ratio", "real-time factor of speech"),
}


def apply_gates(report: "Report", limits: Mapping[str, float]) -> None:
    """Add an assertion to the report for each limit, and set `report.passed`."""
    from engine.analysis.results import Assertion

    for name, expected in limits.items():
        gate = GATES[name]
        values = (attrgetter(figure)(report) for figure in gate.figures)
        actual = next((value for value in values if value is not None), None)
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
    report.passed = all(assertion.passed for assertion in report.assertions)
