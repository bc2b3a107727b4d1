"""The thread pool, and the native loop that runs a table of jobs and reads the clock between stages.

The calling thread runs `run_table`, and each helper thread runs `serve`. Both are kernels, so no thread holds the
interpreter lock. A job's chunks are dealt out in ranges, one to each thread, so that every thread streams through
memory in order. A thread that has finished its range steals chunks from the end of the others':

    chunks   | 0  1  2  3  4  5 | 6  7  8  9  10  11 |
               thread 0 ->        thread 1 ->     <- thread 0, once it has finished its own

The caller works too, and waits only for chunks that were claimed. So a thread that the system has set aside costs its
own share and no more.

The threads share one array of 64-bit words. Its rows are 128 bytes long, so that each has its own cache lines:

    row SETTINGS           the words THREADS to RESTING, which the helpers only read
    row FINISHED           the count of finished chunks, which only grows
    row FIRST_THREAD + n   thread n's RANGE, and the address of its SCRATCH

A range is a single word, so one compare-and-swap claims chunks and tells which job they belong to:

    bit   63                 40 39           20 19            0
        | job's row in table   | next chunk    | end of range  |
"""

import ctypes
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.kernels.arrays import CACHE_LINE, aligned, round_up
from llmtop.engine.kernels.codegen.compiler import Compiler
from llmtop.engine.kernels.codegen.flow import Variable, loop, repeat, when
from llmtop.engine.kernels.codegen.kernel import CHUNKS, FUNCTION, JOB_WORDS, STAGE, Job, Work, kernel
from llmtop.engine.kernels.codegen.maths import minimum
from llmtop.engine.kernels.codegen.target import relax
from llmtop.engine.kernels.codegen.values import I32, I64, VOID, Index, Pointer, Value, call, emit, index, where

ROW_WORDS = 16
ROW_BYTES = 8 * ROW_WORDS
SETTINGS, FINISHED, FIRST_THREAD = range(3)

# The words of the row SETTINGS.
THREADS = 0  # their number, with the caller
TABLE = 1  # the address of the running table of jobs
CLOCK = 2  # the address of the C function that reads the clock
YIELD = 3  # the address of the C function that gives up the core
BUSY = 4  # 1 while a table runs
CLOSED = 5  # 1 once the helpers must exit
RESTING = 6  # 1 if the helpers should sleep at once

# The words of a thread's row.
RANGE = 0
SCRATCH = 8  # in the second cache line, which claims do not disturb

CHUNK_BITS = 20
CHUNK_MASK = (1 << CHUNK_BITS) - 1
CHUNKS_TO_WAKE = 2  # a thread gets at least this many, so small stages involve few threads
MOST_CHUNKS_CLAIMED = 32
JOBS_PREFETCHED_AHEAD = 3
SPINS_BEFORE_YIELD = 200  # about 5 µs
IDLE_NS_BEFORE_SLEEP = 3_000_000

NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
CLOCK_WRITES_RESULT = sys.version_info >= (3, 13)


def clock_address() -> int:
    """Find the C function behind `time.perf_counter_ns`. It exists on every system and needs no interpreter lock."""
    return address_of(ctypes.pythonapi["PyTime_PerfCounterRaw" if CLOCK_WRITES_RESULT else "_PyTime_GetPerfCounter"])


def yield_address() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def read_clock(function: Value) -> Value:
    """Emit a call of the function at `clock_address()`, and give its nanoseconds."""
    if not CLOCK_WRITES_RESULT:
        return call(function, I64)
    result = Variable(0)
    call(function, I32, Value(result.slot))
    return result.value


def typed(word: Pointer) -> Any:
    """Give a typed pointer to a word, which llvmlite's atomic instructions still need."""
    return emit().inttoptr(word.address.ir, I64.as_pointer())


def load_acquire(word: Pointer) -> Value:
    return Value(emit().load_atomic(word.ir, "acquire", 8, typ=I64))


def store_release(word: Pointer, value: Index) -> None:
    emit().store_atomic(index(value).ir, typed(word), "release", 8)


def compare_and_swap(word: Pointer, expected: Value, new: Value) -> Value:
    """Store `new` if the word still holds `expected`, and tell whether it did."""
    old_and_success = emit().cmpxchg(typed(word), expected.ir, new.ir, "acq_rel", "acquire")
    return Value(emit().extract_value(old_and_success, 1))


def pack_range(job_number: Value, first: Value, end: Value) -> Value:
    return (((job_number << CHUNK_BITS) | first) << CHUNK_BITS) | end


def next_chunk(chunk_range: Value) -> Value:
    return (chunk_range >> CHUNK_BITS) & CHUNK_MASK


def end_chunk(chunk_range: Value) -> Value:
    return chunk_range & CHUNK_MASK


def has_chunks(chunk_range: Value) -> Value:
    return next_chunk(chunk_range) < end_chunk(chunk_range)


def wait_a_moment(state: Pointer, spins: Variable) -> None:
    """Spin once. After many spins, also offer the core to other threads."""
    relax()
    spins.value += 1
    with when(spins.value > SPINS_BEFORE_YIELD):
        call(state[YIELD], I32)


def run_chunks(state: Pointer, me: Value) -> None:
    """Run the chunks of this thread's range and then of all others, claiming a quarter of what is left at a time."""
    threads = state[THREADS]
    finished = Variable(0)
    scratch = state.row(me + FIRST_THREAD)[SCRATCH]
    for distance in loop(0, threads):
        word = state.row((me + distance) % threads + FIRST_THREAD) + RANGE
        mine = distance.equals(0)
        with repeat(lambda: has_chunks(load_acquire(word))):  # noqa: B023 (called at once)
            seen = load_acquire(word)
            first = next_chunk(seen)
            end = end_chunk(seen)
            count = minimum((end - first) // 4 + 1, MOST_CHUNKS_CLAIMED)
            with when(first < end):
                # The owner takes from the front of a range, and other threads from its back.
                remaining = where(mine, seen + (count << CHUNK_BITS), seen - count)
                with when(compare_and_swap(word, seen, remaining)):
                    table = Pointer.at(load_acquire(state + TABLE), I64)
                    job = table + (seen >> (2 * CHUNK_BITS)) * JOB_WORDS
                    first = where(mine, first, end - count)
                    for chunk in loop(first, first + count):
                        call(job[FUNCTION], VOID, job.address, chunk, scratch)
                    finished.value += count
    with when(finished.value > 0):
        emit().atomic_rmw("add", typed(state.row(FINISHED)), finished.value.ir, "acq_rel")


@kernel
def run_table(work: Work, state: Pointer, table: Pointer, count: Value, times: Pointer) -> None:
    """Run `count` jobs in order, and finish each before the next begins.

    This kernel has no chunks, so `work.chunk` carries a flag. If it is 1, each stage's nanoseconds are added to
    `times`.
    """
    store_release(state + TABLE, table.address)
    stage_start = Variable(read_clock(state[CLOCK]))
    expected = Variable(load_acquire(state.row(FINISHED)))
    for number in loop(0, count):
        job = table.row(number)
        chunks = job[CHUNKS]
        # The last token's weights have pushed the table and the times out of the cache.
        for line in range(0, 8 * JOB_WORDS, CACHE_LINE):
            table.row(number + JOBS_PREFETCHED_AHEAD).prefetch(line)
        (times + job[STAGE]).prefetch(CACHE_LINE)
        threads_used = minimum(state[THREADS], chunks // CHUNKS_TO_WAKE)
        with when(threads_used <= 1):
            for chunk in loop(0, chunks):
                call(job[FUNCTION], VOID, job.address, chunk, state.row(FIRST_THREAD)[SCRATCH])
        with when(threads_used > 1):
            for thread in loop(0, threads_used):
                first = thread * chunks // threads_used
                end = (thread + 1) * chunks // threads_used
                store_release(state.row(thread + FIRST_THREAD) + RANGE, pack_range(number, first, end))
            run_chunks(state, index(0))
            expected.value += chunks
            spins = Variable(0)
            with repeat(lambda: load_acquire(state.row(FINISHED)) < expected.value):
                wait_a_moment(state, spins)
        with when((work.chunk > 0) & (job[STAGE] >= 0)):
            now = read_clock(state[CLOCK])
            times[job[STAGE]] += now - stage_start.value
            stage_start.value = now


@kernel
def serve(work: Work, state: Pointer) -> None:
    """Help as thread `work.chunk`, and return once the pool has been idle for a while."""
    spins = Variable(0)
    busy_at = Variable(read_clock(state[CLOCK]))
    awake = Variable(1)
    with repeat(lambda: awake.value > 0):
        with when(has_chunks(load_acquire(state.row(work.chunk + FIRST_THREAD) + RANGE))):
            run_chunks(state, work.chunk)
            spins.value = index(0)
        wait_a_moment(state, spins)
        with when(spins.value > SPINS_BEFORE_YIELD):
            now = read_clock(state[CLOCK])
            just_worked = spins.value.equals(SPINS_BEFORE_YIELD + 1)
            busy_at.value = where((load_acquire(state + BUSY) > 0) | just_worked, now, busy_at.value)
            is_wanted = (load_acquire(state + CLOSED) | load_acquire(state + RESTING)).equals(0)
            awake.value = (is_wanted & (now - busy_at.value < IDLE_NS_BEFORE_SLEEP)).unsigned(I64)


class Call:
    """A job, ready to be called from Python on the calling thread."""

    def __init__(self, compiler: Compiler, job: Job) -> None:
        # `words` holds addresses inside these two, so they must stay alive.
        self.job = job
        self.cursor = np.array([0, 1])  # position 0, one token
        function = compiler.address(job.code)
        self.words = np.array(job.words(function, self.cursor, 1))
        self.function = NATIVE(function)
        self.address = self.words.ctypes.data

    def __call__(self, chunk: int = 0) -> None:
        self.function(self.address, chunk, None)


class Pool:
    """Threads that run tables of jobs. The calling thread is thread 0, so there is one helper fewer than `threads`."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.compiler = compiler
        self.threads = threads
        self.state = aligned((FIRST_THREAD + threads, ROW_WORDS), np.int64)
        self.settings = self.state[SETTINGS].data  # a memoryview sets a word in a third of numpy's time
        self.settings[THREADS] = threads
        self.settings[CLOCK] = clock_address()
        self.settings[YIELD] = yield_address()
        self.scratch = aligned((threads, 0), np.uint8)
        self.wanted = threading.Event()
        self.serve = Call(compiler, serve(self.state))
        self.helpers = [threading.Thread(target=self.help, args=(me,), daemon=True) for me in range(1, threads)]
        for helper in self.helpers:
            helper.start()

    def help(self, me: int) -> None:
        """Run a helper thread, which sleeps in Python and works in native code."""
        while not self.settings[CLOSED]:
            self.wanted.clear()
            if not self.settings[BUSY] and not self.settings[CLOSED]:
                self.wanted.wait()
            self.serve(me)

    def reserve_scratch(self, size: int) -> None:
        """Give each thread at least `size` bytes of scratch memory."""
        if size > self.scratch.shape[1]:
            self.scratch = aligned((self.threads, round_up(size, ROW_BYTES)), np.uint8)
            self.state[FIRST_THREAD:, SCRATCH] = [row.ctypes.data for row in self.scratch]

    def bind(self, table: NDArray[np.int64], times: NDArray[np.int64]) -> Call:
        """Prepare a table for `run`. Each of its rows comes from `Job.words`."""
        return Call(self.compiler, run_table(self.state, table, len(table), times))

    def run(self, table: Call, timed: bool) -> None:
        self.settings[RESTING] = 0
        self.settings[BUSY] = 1
        try:
            if not self.wanted.is_set():
                self.wanted.set()
            table(timed)
        finally:
            self.settings[BUSY] = 0

    def rest(self) -> None:
        """Send the helpers to sleep now."""
        self.settings[RESTING] = 1

    def close(self) -> None:
        self.settings[CLOSED] = 1
        for helper in self.helpers:
            while helper.is_alive():  # another helper may clear the event that was meant for this one
                self.wanted.set()
                helper.join(0.01)
