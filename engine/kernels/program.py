"""Runs a tape and times its stages."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.kernels.codegen.flow import repeat, when
from llmtop.engine.kernels.codegen.kernel import NO_STAGE, Work, kernel
from llmtop.engine.kernels.codegen.values import Value
from llmtop.engine.kernels.pool import Pool, clock_address, read_clock
from llmtop.engine.kernels.tape import Operation, Tape
from llmtop.engine.records.stages import Stage

Tap = Callable[[Stage, NDArray[Any]], None]  # sees each operation's output, a row for each token
Segment = Callable[[bool], None]  # runs some operations, and times them if it is given True


class Program:
    """A tape's operations, ready to run on a pool.

    Neighbouring operations that have jobs become one native call. A timed run adds each stage's nanoseconds to
    `times[slots[identity]]`.
    """

    def __init__(
        self, operations: list[Operation], pool: Pool, slots: Mapping[Any, int], times: NDArray[np.int64]
    ) -> None:
        self.operations = operations
        self.pool = pool
        self.slots = slots
        self.times = times
        self.cursor = np.zeros(2, np.int64)  # The kernels read the position and the tokens here.
        self.position = 0
        self.tokens = 0
        self.clock_reads = 0  # in one timed run
        self.in_numpy = [operation for operation in operations if not operation.jobs]
        self.segments: list[Segment] = []
        for is_native, neighbours in groupby(operations, lambda operation: bool(operation.jobs)):
            if is_native:
                self.segments.append(self.native([*neighbours]))
            else:
                self.segments += [partial(self.interpret, operation) for operation in neighbours]
        self.clock_reads += 2 * len(self.in_numpy)
        self.singles: list[Segment] = []  # one for each operation, made when a tap first needs them

    def native(self, operations: list[Operation]) -> Segment:
        """Put the operations' jobs into one table. The last job of each stage reads the clock."""
        rows = []
        for operation, following in zip(operations, [*operations[1:], None], strict=True):
            identity = operation.stage.identity
            ends_stage = following is None or following.stage.identity != identity
            for job in operation.jobs:
                slot = NO_STAGE
                if ends_stage and job is operation.jobs[-1]:
                    slot = self.slots[identity]
                    self.clock_reads += 1
                rows.append(job.words(self.pool.compiler.address(job.code), self.cursor, len(operation.output), slot))
                self.pool.reserve_scratch(job.scratch_bytes)
        return partial(self.pool.run, self.pool.bind(np.array(rows), self.times))

    def interpret(self, operation: Operation, timed: bool) -> None:
        """Run an operation's numpy reference."""
        start = perf_counter_ns()
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as they do in the vector kernels
            operation.reference(self.position, min(self.tokens, len(operation.output)))
        if timed:
            self.times[self.slots[operation.stage.identity]] += perf_counter_ns() - start

    def run(self, position: int, tokens: int, *, timed: bool = False, tap: Tap | None = None) -> None:
        """Run the pass for `tokens` tokens, of which the first is at `position`."""
        self.cursor[0] = self.position = position
        self.cursor[1] = self.tokens = tokens
        if tap is None:
            for segment in self.segments:
                segment(timed)
            return
        if not self.singles:
            self.singles = [
                self.native([operation]) if operation.jobs else partial(self.interpret, operation)
                for operation in self.operations
            ]
        for operation, segment in zip(self.operations, self.singles, strict=True):
            segment(timed)
            tap(operation.stage, operation.output[:tokens])


@kernel
def spin(work: Work, clock: Value, nanoseconds: Value) -> None:
    with when(nanoseconds > 0):
        end = read_clock(clock) + nanoseconds
        with repeat(lambda: read_clock(clock) < end):
            pass


def plant_delay(tape: Tape, label: str, milliseconds: float) -> None:
    """Waste time in one stage, spread over its layers, so that users can see their gates fail."""
    places = [
        place for place, operation in enumerate(tape.operations) if operation.stage.label == label and operation.jobs
    ]
    for place in places:
        job = spin(clock_address(), round(milliseconds * 1e6 / len(places)))
        tape.operations[place] = replace(tape.operations[place], jobs=[*tape.operations[place].jobs, job])


def clock_cost_ns(pool: Pool, stages: int = 500, trials: int = 9) -> float:
    """Measure what timing one stage costs, by running a table of empty stages with the clock and without."""
    job = spin(0, 0)
    cursor = np.zeros(2, np.int64)
    words = job.words(pool.compiler.address(job.code), cursor, 1, stage=0)
    table = pool.bind(np.array([words] * stages), np.zeros(1, np.int64))

    def duration(timed: bool) -> int:
        start = perf_counter_ns()
        table(timed)
        return perf_counter_ns() - start

    return max(0.0, float(np.median([duration(True) - duration(False) for _ in range(trials)])) / stages)
