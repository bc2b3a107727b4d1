"""Measures this machine's sustained bandwidth and peak arithmetic in a process of their own, and remembers them."""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import median
from time import perf_counter_ns, sleep, time

import msgspec
import numpy as np
from msgspec.structs import replace

from llmtop.engine.common.child import Link, isolated
from llmtop.engine.common.files import cache_folder, replacing
from llmtop.engine.common.progress import Progress, silent
from llmtop.engine.kernels import probes
from llmtop.engine.kernels.codegen.compiler import compiler_for, digest
from llmtop.engine.kernels.codegen.kernel import Job
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.pool import Pool
from llmtop.engine.machine.facts import free_memory, this_machine
from llmtop.engine.meters.system import SystemMeter
from llmtop.engine.records.descriptions import Peaks

logger = logging.getLogger(__name__)

METHOD = 2  # Peaks that were cached by another method are measured again.
LEAST_BUFFER_BYTES = 512 << 20
TIMES_THE_CACHE = 4
# The ways of reading to try, as the number of streams and the bytes prefetched ahead. Processors differ in the best.
READ_PATTERNS = ((1, 2048), (1, 4096), (1, 8192), (2, 2048), (4, 1024), (8, 512), (8, 0))
CHUNKS_PER_THREAD = 16
PAGE_BYTES = 4096
TRIALS = 3
# Bandwidth depends on the cores that the threads run on, by half on some virtual machines. A nap lets them move.
NAPS = 8
NAP_SECONDS = 0.1
ROUNDS = 20_000  # of multiply-adds, in each chunk
OPERATIONS_PER_MULTIPLY_ADD = 2
STEPS_PER_BYTE_ROUND = 8  # One round of `multiply_bytes` does this many, and one of `multiply_floats` does one.
BYTES_PER_LANE = 4  # A lane that holds one float holds four integers.
DISTURBING_CORES = 0.6  # If other programs keep more cores busy, the peaks are soon measured again.
SECONDS_TO_KEEP_DISTURBED = 600


def durations_ns(pool: Pool, job: Job, trials: int) -> list[int]:
    cursor = np.zeros(2, np.int64)
    table = pool.bind(np.array([job.words(pool.compiler.address(job.code), cursor, 1)]), np.zeros(1, np.int64))
    durations = []
    for _ in range(trials):
        start = perf_counter_ns()
        pool.run(table, timed=False)
        durations.append(perf_counter_ns() - start)
    return durations


def sweep_bytes() -> int:
    """Give the size of a buffer that pushes everything else out of the caches."""
    cache_bytes = this_machine().cache_bytes or 0
    wanted = max(LEAST_BUFFER_BYTES, TIMES_THE_CACHE * cache_bytes)
    return min(wanted, free_memory() // 2)


def measure_peaks(_link: Link, threads: int) -> Peaks:
    """Time three kernels: one only reads memory, one only multiplies floats, and one only multiplies bytes."""
    target = host_target()
    chunks = CHUNKS_PER_THREAD * threads
    pool = Pool(compiler_for(target), threads)
    out = np.zeros((chunks, 32), np.float32)
    size = sweep_bytes()
    size -= size % (chunks * PAGE_BYTES)
    memory = np.ones(size, np.uint8)
    inputs = np.full(1024, 0.5, np.float32)
    reads = [probes.read_streams(memory, size, out, streams=n, ahead=ahead).split(chunks) for n, ahead in READ_PATTERNS]
    operations = OPERATIONS_PER_MULTIPLY_ADD * probes.CHAINS * target.lanes * ROUNDS * chunks
    floats = probes.multiply_floats(inputs, ROUNDS, out).split(chunks)
    integers = probes.multiply_bytes(inputs, ROUNDS // STEPS_PER_BYTE_ROUND, out).split(chunks)
    pool.compiler.prepare((job.code for job in (*reads, floats, integers)), silent)

    meter = SystemMeter()
    read = min(reads, key=lambda job: median(durations_ns(pool, job, TRIALS)))
    durations: list[list[int]] = [[], [], []]
    for _ in range(NAPS):
        sleep(NAP_SECONDS)
        for job, own in zip((read, floats, integers), durations, strict=True):
            own += durations_ns(pool, job, TRIALS)
    # Memory is shared, and its best burst is half as fast again as what it keeps up. A core's arithmetic is its own.
    read_ns, float_ns, integer_ns = median(durations[0]), min(durations[1]), min(durations[2])

    peaks = Peaks(
        threads=threads,
        gb_s=round(size / read_ns, 2),
        gflop_s=round(operations / float_ns, 1),
        integer_gop_s=round(BYTES_PER_LANE * operations / integer_ns, 1),
        buffer_bytes=size,
        measured=datetime.now().astimezone().isoformat(timespec="seconds"),
    )
    others_load = meter.sample().others_load or 0
    return replace(peaks, disturbed=others_load > DISTURBING_CORES)


def cache_path(threads: int) -> Path:
    return cache_folder("peaks") / f"{digest((this_machine(), host_target().name, METHOD))}-{threads}.json"


def known_peaks(threads: int) -> Peaks | None:
    """Give the cached peaks, if there are any. Those that other programs disturbed expire."""
    try:
        path = cache_path(threads)
        peaks = msgspec.json.decode(path.read_bytes(), type=Peaks)
        age_seconds = time() - path.stat().st_mtime
    except (OSError, ValueError):
        return None
    if peaks.disturbed and age_seconds > SECONDS_TO_KEEP_DISTURBED:
        return None
    return peaks


def peaks_for(threads: int, progress: Progress, *, again: bool = False) -> Peaks:
    """Give the peaks for a number of threads. They are measured if none are cached, or if `again` is set."""
    if not again and (peaks := known_peaks(threads)):
        logger.info("Found this machine's peaks in %s", cache_path(threads))
        return peaks
    progress("Measuring this machine's peaks", 0, 0)
    peaks = isolated(measure_peaks, threads)
    logger.info("Measured %s", peaks)
    with suppress(OSError):  # a cache that cannot be written costs only time
        cache_path(threads).parent.mkdir(parents=True, exist_ok=True)
        with replacing(cache_path(threads)) as scratch:
            scratch.write_bytes(msgspec.json.encode(peaks))
    return peaks
