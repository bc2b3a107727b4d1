"""Times a fixed piece of work between a profile's runs, from which `diff` learns how the machine's speed drifted.

The work is a product of a matrix and a vector, on all fast cores and from main memory, as in decode. It uses none of
llmtop's kernels, no BLAS and no setting of the run, so nothing that is under test can change it. It has a process of
its own, so that its matrix is in no figure of the model's memory.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from llmtop.engine.common.child import Child, Link
from llmtop.engine.machine.facts import default_threads, free_memory, this_machine
from llmtop.engine.records.steps import Yardstick

logger = logging.getLogger(__name__)

VERSION = 1  # Raise it with any change to the work, so that it is never compared with older recordings'.
LEAST_MATRIX_BYTES = 256 << 20
TIMES_THE_CACHE = 2
COLUMNS = 1024
ROW_BYTES = 4 * COLUMNS
PIECES_PER_THREAD = 8
SWEEPS = 3  # through the matrix, in one measurement
NAP_SECONDS = 0.002
MOST_NAPS = 250


def matrix_bytes() -> int:
    """Give a size that does not fit the processor's caches."""
    return max(LEAST_MATRIX_BYTES, TIMES_THE_CACHE * (this_machine().cache_bytes or 0))


def has_room_beside(weight_bytes: int) -> bool:
    """Tell whether the matrix fits without pushing a model's weights out. Mapped weights count as free memory."""
    return free_memory() - weight_bytes > 2 * matrix_bytes()


def serve(link: Link) -> None:
    """Do the work for each message. Answer with its time, and with the processor time that was used so far."""
    threads = default_threads()
    matrix = np.ones((matrix_bytes() // ROW_BYTES, COLUMNS), np.float32)
    pieces = np.array_split(matrix, PIECES_PER_THREAD * threads)
    multiply = partial(np.einsum, "j,ij->i", np.ones(COLUMNS, np.float32))  # It releases the interpreter lock.
    work = f"version {VERSION}, {matrix.nbytes >> 20} MiB, {threads} threads, numpy {np.__version__}"
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(multiply, pieces))  # The threads start.
        while link.receive():
            start = time.perf_counter_ns()
            for _ in range(SWEEPS):
                list(pool.map(multiply, pieces))
            link.send((Yardstick(work=work, wall_ns=time.perf_counter_ns() - start), time.process_time()))


def wait_for_idle_threads() -> None:
    """Wait until this process is at rest. An engine's threads spin after a pass, and would take the work's cores."""
    for _ in range(MOST_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 4:
            return
    logger.info("The engine's threads were still busy when the fixed work began")


class YardstickProcess:
    """The process that does the work. It ends with the one that started it."""

    def __init__(self) -> None:
        self.child = Child(serve)
        self.cpu_seconds = 0.0

    def measure(self) -> Yardstick:
        """Do the work once. The model stands still meanwhile."""
        wait_for_idle_threads()
        self.child.send(True)
        answer: tuple[Yardstick, float] = self.child.answer()
        yardstick, self.cpu_seconds = answer
        return yardstick

    def cpu_seconds_with_caller(self) -> float:
        """Give the processor time of both processes, which is not the load of other programs."""
        return time.process_time() + self.cpu_seconds

    def close(self) -> None:
        self.child.close()
