"""How `bench` ends once its result is written, whether it measured models or servers."""

from typing import TYPE_CHECKING

import click

from llmtop.output.destination import Output
from llmtop.output.terminal import warn

if TYPE_CHECKING:
    from llmtop.engine.bench.benchmark_format import Benchmark


def print_warnings_and_gate(result: "Benchmark", output: Output) -> None:
    """Put on standard error what the reader of a log must not miss. An interrupted benchmark ends here."""
    from llmtop.exports.bench_gate import gate_line

    for warning in result.warnings:
        warn(warning)
    if result.gate and not output.is_shown:
        click.echo(gate_line(result, result.gate), err=True)
    if result.interrupted:
        raise KeyboardInterrupt
