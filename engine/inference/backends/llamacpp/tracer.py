"""Tells the callbacks what to do in a pass, and reads what they noted."""

import ctypes
import statistics
from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.ggml.graph import VIEW_OPS
from llmtop.engine.inference.backends.llamacpp import callback
from llmtop.engine.inference.backends.llamacpp.callback import MAX_EXPERTS, MAX_NODES, MAX_OPS, MAX_ROUTED, Errand, Word
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.inference.backends.llamacpp.nodes import check_layout
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.pool import address_of, clock_address

Integers: TypeAlias = NDArray[np.int64]

ROUTED_PRODUCT = "MUL_MAT_ID"
TAKES_ADDRESS = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
COST_TRIALS = 9
LAST_ERRAND = (-1,) * len(Errand)
NO_ERRANDS = np.array([LAST_ERRAND], np.int64)


class PassClock(NamedTuple):
    """What the clock showed during one pass."""

    listed: Integers  # when the scheduler asked about each node, which is after the copies into that node's split
    readings: Integers  # after the processor's nodes, or after all nodes in a pass that was stepped through
    end: int


def number_ops(library: Library, names: set[str]) -> dict[str, int]:
    """Find the numbers of these operations. ggml does not tell how many there are, so stop at the last one needed."""
    numbers: dict[str, int] = {}
    for op in range(MAX_OPS):
        name = library.ggml["ggml_op_name"](op).decode()
        if name in names:
            numbers[name] = op
        if len(numbers) == len(names):
            break
    return numbers


class Tracer:
    """Times the nodes of a pass, either by stamping, which leaves the pass as it is, or by stepping through it."""

    def __init__(self, library: Library, *, on_host: bool) -> None:
        check_layout(library)
        compiler = compiler_for(host_target())
        self.evaluation_callback = compiler.address(callback.EvaluationCallback(callback.on_node, (), ()))
        self.abort_callback = compiler.address(callback.AbortCallback(callback.after_node, (), ()))
        self.mark_end = TAKES_ADDRESS(compiler.address(callback.AbortCallback(callback.mark_end, (), ())))

        ops = number_ops(library, {*VIEW_OPS, ROUTED_PRODUCT})
        # Each of these two has a byte for each operation, for use as `Word.STOPS`.
        self.working_ops = np.ones(MAX_OPS, np.uint8)
        self.working_ops[[ops[name] for name in VIEW_OPS]] = 0
        self.routed_ops = np.zeros(MAX_OPS, np.uint8)
        self.routed_ops[ops[ROUTED_PRODUCT]] = 1

        # The callbacks write to these arrays. `Word` says what each holds.
        self.addresses = np.zeros(MAX_NODES, np.int64)
        self.readings = np.zeros(MAX_NODES, np.int64)
        self.listed_at = np.zeros(MAX_NODES, np.int64)
        self.stopped_at = np.zeros(MAX_NODES, np.int64)
        self.used = np.zeros((MAX_ROUTED, MAX_EXPERTS), np.uint8)
        self.errands = NO_ERRANDS
        self.state = np.zeros(len(Word), np.int64)
        self.state[Word.CLOCK] = clock_address()
        self.state[Word.NODES] = self.addresses.ctypes.data
        self.state[Word.READINGS] = self.readings.ctypes.data
        self.state[Word.STOPPED_AT] = self.stopped_at.ctypes.data
        self.state[Word.LISTED_AT] = 0 if on_host else self.listed_at.ctypes.data
        self.state[Word.USED] = self.used.ctypes.data
        self.state[Word.ROUTED_OP] = ops[ROUTED_PRODUCT] if on_host else -1
        self.state[Word.ON_NODE] = self.evaluation_callback
        self.state[Word.AFTER_NODE] = self.abort_callback

    def start_stamping(self, errands: Integers | None) -> None:
        """Read the clock in the abort callback, which finds the routed products by `errands`.

        Errands come from an earlier pass of the same graph. Without them, the scheduler stops at each routed product.
        """
        self.errands = NO_ERRANDS if errands is None else errands
        self.reset()
        self.state[Word.STAMPING] = 1
        if errands is None:
            self.state[Word.STOPS] = self.routed_ops.ctypes.data

    def start_stepping(self, hook: Callable[[int], None] | None = None) -> None:
        """Stop after each node to give `hook` the node's address, and then to read the clock."""
        self.errands = NO_ERRANDS
        self.reset()
        self.state[Word.STOPS] = self.working_ops.ctypes.data
        if hook:
            self.hook = TAKES_ADDRESS(hook)
            self.state[Word.HOOK] = address_of(self.hook)

    def reset(self) -> None:
        """Forget the last pass, and list the nodes of the next."""
        self.used[: self.state[Word.ROUTED_COUNT]] = 0
        for word in (Word.NODE_COUNT, Word.READING_COUNT, Word.ROUTED_COUNT, Word.STOPS, Word.HOOK):
            self.state[word] = 0
        self.state[Word.ERRANDS] = self.errands.ctypes.data
        self.state[Word.LISTING] = 1

    def stop(self) -> None:
        self.mark_end(self.state.ctypes.data)
        self.state[Word.LISTING] = 0
        self.state[Word.STAMPING] = 0

    def nodes(self) -> Integers:
        """Give the addresses of the last pass's nodes, views included."""
        return self.addresses[: self.state[Word.NODE_COUNT]]

    def durations(self) -> Integers:
        """Give the nanoseconds that led up to each reading of the clock."""
        return np.diff(self.readings[: self.state[Word.READING_COUNT]], prepend=self.state[Word.START])

    def clock(self) -> PassClock:
        """Give all readings of the last pass of a model that is on a device."""
        return PassClock(
            listed=self.listed_at[: self.state[Word.NODE_COUNT]],
            readings=self.readings[: self.state[Word.READING_COUNT]],
            end=int(self.state[Word.END]),
        )

    def stops(self) -> Integers:
        """Give the place in `nodes` of the node that each reading followed, after a pass that was stepped through."""
        return self.stopped_at[: self.state[Word.READING_COUNT]]

    def experts(self) -> list[list[int]]:
        """List the experts that each routed product used."""
        return [np.flatnonzero(row).tolist() for row in self.used[: self.state[Word.ROUTED_COUNT]]]

    def stamping_cost_ns(self, errands: Integers) -> int:
        """Time all that stamping added to the pass that has just run. Its readings are lost."""
        code = callback.AbortCallback(callback.repeat_calls, (), ())
        repeat_calls = TAKES_ADDRESS(compiler_for(host_target()).address(code))
        errands = errands.copy()
        errands[:, Errand.DELAY_NS] = 0
        counts = [Word.NODE_COUNT, Word.READING_COUNT]
        calls = self.state[counts]
        trials = []
        for _ in range(COST_TRIALS):
            start = perf_counter_ns()
            self.start_stamping(errands)
            self.state[counts] = calls
            repeat_calls(self.state.ctypes.data)
            self.stop()
            trials.append(perf_counter_ns() - start)
        return round(statistics.median(trials))
