"""llmtop bench URL"""

from collections.abc import Mapping, Sequence

from llmtop.commands.benchmark_result import print_warnings_and_gate
from llmtop.engine.bench.axes import Value
from llmtop.engine.common.errors import EngineError
from llmtop.operations.load_testing import ServerOptions, make_plan
from llmtop.operations.reporting import EXIT_CODES, GATE_FAILED
from llmtop.options.traffic import TrafficOptions
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.requests import RunOptions


def bench_servers(
    urls: Sequence[str],
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    options: ServerOptions,
    output: Output,
) -> int:
    """Send the loads, print the result, and return the exit code."""
    from llmtop.engine.bench.servers import run_load_test
    from llmtop.exports.bench_gate import failures_in_words
    from llmtop.exports.load import csv_rows, document

    output.refuse_to_overwrite(traffic.prompts)
    plan = make_plan(urls, axes, run, traffic, options)
    with progress_bar() as progress:
        result = run_load_test(plan, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    print_warnings_and_gate(result, output)

    cause = next((row.error for row in result.results if row.error), "no answer")
    if not any(row.runs for row in result.results):
        warn(f"Every request failed: {cause.rstrip('.')}.")
        return EngineError.exit_code
    if options.threshold is not None and result.gate is None:
        if not all(row.runs for row in result.results):
            warn(f"The gate has nothing to compare, because one server failed every request: {cause.rstrip('.')}.")
        elif result.failed_requests:
            warn(f"Gate failed: B {failures_in_words(result)}.")
            return GATE_FAILED
        else:
            warn("The gate needs TTFT and TPOT from both servers, on the same prompts. See the warnings, or raise -n.")
        return EngineError.exit_code
    if options.threshold is None:
        suggest(output, "watch the server while it works", "attach", plan.endpoints[0].url)
    return EXIT_CODES[result.outcome or "passed"]
