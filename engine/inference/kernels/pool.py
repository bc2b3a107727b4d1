"""The thread pool, and the native loop that runs a table of jobs and reads the clock between stages.

A job's chunks are dealt out in ranges, one to each thread, so that every thread streams through memory in order. A
thread that has finished its range takes chunks from the end of the others'. The caller works too, and waits only for
chunks that were claimed: a thread that the system has set aside costs its own share and no more.
"""

import ctypes
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.inference.kernels.arrays import CACHE_LINE, aligned
from engine.inference.kernels.codegen.compiler import Compiler
from engine.inference.kernels.codegen.flow import Variable, loop, repeat, when
from engine.inference.kernels.codegen.kernel import CHUNKS, FUNCTION, JOB_WORDS, STAGE, Job, Work, kernel
from engine.inference.kernels.codegen.maths import minimum
from engine.inference.kernels.codegen.target import relax
from engine.inference.kernels.codegen.values import I32, I64, VOID, Index, Pointer, Value, call, emit, index, where

# The shared state is rows of 128 bytes, so that no two threads write to one cache line without need.
ROW_WORDS = 16
SETTINGS, FINISHED, FIRST_THREAD = range(3)  # rows
THREADS, TABLE, CLOCK, YIELD, BUSY, CLOSED, RESTING = range(7)  # words of SETTINGS
RANGE, SCRATCH = 0, 8  # words of a thread's row. RANGE packs the job's number, its next chunk and its end.
CHUNK_BITS = 20
CHUNK_MASK = (1 << CHUNK_BITS) - 1
CHUNKS_TO_WAKE = 2  # a thread gets at least this many, so small stages involve few threads
MOST_CHUNKS_CLAIMED = 32
SPINS_BEFORE_YIELD = 200  # about 5 µs
IDLE_NS_BEFORE_SLEEP = 3_000_000

NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
CLOCK_WRITES_RESULT = sys.version_info >= (3, 13)


def clock_address() -> int:
    """The C function behind `time.perf_counter_ns`: it exists on every system and needs no interpreter lock."""
    return address_of(ctypes.pythonapi["PyTime_PerfCounterRaw" if CLOCK_WRITES_RESULT else "_PyTime_GetPerfCounter"])


def yield_address() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def read_clock(function: Value) -> Value:
    if not CLOCK_WRITES_RESULT:
        return call(function, I64)
    result = Variable(0)
    call(function, I32, Value(result.slot))
    return result.value


def typed(word: Pointer) -> Any:
    """llvmlite's atomic instructions still ask a pointer what it points to."""
    return emit().inttoptr(word.address.ir, I64.as_pointer())


def shared(word: Pointer) -> Value:
    return Value(emit().load_atomic(word.ir, "acquire", 8, typ=I64))


def publish(word: Pointer, value: Index) -> None:
    emit().store_atomic(index(value).ir, typed(word), "release", 8)


def replace_if(word: Pointer, expected: Value, new: Value) -> Value:
    return Value(emit().extract_value(emit().cmpxchg(typed(word), expected.ir, new.ir, "acq_rel", "acquire"), 1))


def has_chunks(chunk_range: Value) -> Value:
    return (chunk_range >> CHUNK_BITS & CHUNK_MASK) < (chunk_range & CHUNK_MASK)


def wait_a_moment(state: Pointer, spins: Variable) -> None:
    relax()
    spins.value += 1
    with when(spins.value > SPINS_BEFORE_YIELD):
        call(state[YIELD], I32)


def work_off(state: Pointer, me: Value) -> None:
    """Run chunks of my own range, then of everyone else's, claiming a quarter of what is left at a time."""
    threads, finished = state[THREADS], Variable(0)
    scratch = state.row(me + FIRST_THREAD)[SCRATCH]
    for distance in loop(0, threads):
        word = state.row((me + distance) % threads + FIRST_THREAD) + RANGE
        mine = distance.equals(0)
        with repeat(lambda: has_chunks(shared(word))):  # noqa: B023 (called at once)
            seen = shared(word)
            first, end = seen >> CHUNK_BITS & CHUNK_MASK, seen & CHUNK_MASK
            count = minimum((end - first) // 4 + 1, MOST_CHUNKS_CLAIMED)
            with (
                when(first < end),
                when(replace_if(word, seen, where(mine, seen + (count << CHUNK_BITS), seen - count))),
            ):
                job = Pointer.at(shared(state + TABLE), I64) + (seen >> 2 * CHUNK_BITS) * JOB_WORDS
                first = where(mine, first, end - count)
                for chunk in loop(first, first + count):
                    call(job[FUNCTION], VOID, job.address, chunk, scratch)
                finished.value += count
    with when(finished.value > 0):
        emit().atomic_rmw("add", typed(state.row(FINISHED)), finished.value.ir, "acq_rel")


@kernel
def run_table(work: Work, state: Pointer, table: Pointer, count: Value, times: Pointer) -> None:
    """`work.chunk` is 1 to add each stage's nanoseconds to `times`, and 0 to leave the clock alone."""
    publish(state + TABLE, table.address)
    last = Variable(read_clock(state[CLOCK]))
    expected = Variable(shared(state.row(FINISHED)))
    for number in loop(0, count):
        job = table.row(number)
        chunks = job[CHUNKS]
        # The last token's weights have pushed the table and the times out of the cache.
        for line in range(0, 8 * JOB_WORDS, CACHE_LINE):
            table.row(number + 3).prefetch(line)
        (times + job[STAGE]).prefetch(CACHE_LINE)
        takers = minimum(state[THREADS], chunks // CHUNKS_TO_WAKE)
        with when(takers <= 1):
            for chunk in loop(0, chunks):
                call(job[FUNCTION], VOID, job.address, chunk, state.row(FIRST_THREAD)[SCRATCH])
        with when(takers > 1):
            for thread in loop(0, takers):
                first = thread * chunks // takers
                end = (thread + 1) * chunks // takers
                publish(state.row(thread + FIRST_THREAD) + RANGE, (number << CHUNK_BITS | first) << CHUNK_BITS | end)
            work_off(state, index(0))
            expected.value += chunks
            spins = Variable(0)
            with repeat(lambda: shared(state.row(FINISHED)) < expected.value):
                wait_a_moment(state, spins)
        with when((work.chunk > 0) & (job[STAGE] >= 0)):
            now = read_clock(state[CLOCK])
            times[job[STAGE]] += now - last.value
            last.value = now


@kernel
def serve(work: Work, state: Pointer) -> None:
    """Help as thread `work.chunk`, and return once the pool has been idle for a while."""
    spins = Variable(0)
    busy_at = Variable(read_clock(state[CLOCK]))
    awake = Variable(1)
    with repeat(lambda: awake.value > 0):
        with when(has_chunks(shared(state.row(work.chunk + FIRST_THREAD) + RANGE))):
            work_off(state, work.chunk)
            spins.value = index(0)
        wait_a_moment(state, spins)
        with when(spins.value > SPINS_BEFORE_YIELD):
            now = read_clock(state[CLOCK])
            just_worked = spins.value.equals(SPINS_BEFORE_YIELD + 1)
            busy_at.value = where((shared(state + BUSY) > 0) | just_worked, now, busy_at.value)
            is_wanted = (shared(state + CLOSED) | shared(state + RESTING)).equals(0)
            awake.value = (is_wanted & (now - busy_at.value < IDLE_NS_BEFORE_SLEEP)).unsigned(I64)


class Call:
    """A job, ready to be called from Python on the calling thread."""

    def __init__(self, compiler: Compiler, job: Job) -> None:
        self.job, self.cursor = job, np.array([0, 1])  # kept alive for the addresses in `words`
        function = compiler.address(job.code)
        self.words = np.array(job.words(function, self.cursor, 1))
        self.function = NATIVE(function)
        self.address = self.words.ctypes.data

    def __call__(self, chunk: int = 0) -> None:
        self.function(self.address, chunk, None)


class Pool:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.compiler, self.threads = compiler, threads
        self.state = aligned((FIRST_THREAD + threads, ROW_WORDS), np.int64)
        self.settings = self.state[SETTINGS].data  # a memoryview sets a word in a third of numpy's time
        self.state[SETTINGS, [THREADS, CLOCK, YIELD]] = threads, clock_address(), yield_address()
        self.scratch = aligned((threads, 0), np.uint8)
        self.wanted = threading.Event()
        self.serve = Call(compiler, serve(self.state))
        self.helpers = [threading.Thread(target=self.help, args=(me,), daemon=True) for me in range(1, threads)]
        for helper in self.helpers:
            helper.start()

    def help(self, me: int) -> None:
        while not self.settings[CLOSED]:
            self.wanted.clear()
            if not self.settings[BUSY] and not self.settings[CLOSED]:
                self.wanted.wait()
            self.serve(me)

    def reserve_scratch(self, size: int) -> None:
        if size > self.scratch.shape[1]:
            self.scratch = aligned((self.threads, size + -size % 128), np.uint8)
            self.state[FIRST_THREAD:, SCRATCH] = [row.ctypes.data for row in self.scratch]

    def bind(self, table: NDArray[np.int64], times: NDArray[np.int64]) -> Call:
        return Call(self.compiler, run_table(self.state, table, len(table), times))

    def run(self, table: Call, timed: bool) -> None:
        self.settings[RESTING], self.settings[BUSY] = 0, 1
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
