"""Measures this machine's roofs, in a process of their own, and remembers them."""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from time import perf_counter_ns, sleep, time

import msgspec
import numpy as np
from msgspec.structs import replace

from engine.child import Link, isolated
from engine.files import cache_folder, replacing
from engine.inference.kernels import probes
from engine.inference.kernels.codegen.compiler import compiler_for, digest
from engine.inference.kernels.codegen.kernel import Job
from engine.inference.kernels.codegen.target import host_target
from engine.inference.kernels.pool import Pool
from engine.machine import free_memory, this_machine
from engine.meters.system import SystemMeter
from engine.progress import Progress, silent
from engine.records.descriptions import Peaks

logger = logging.getLogger(__name__)

LEAST_BUFFER_BYTES = 512 << 20
TIMES_THE_CACHE = 4
READ_PATTERNS = (
    (1, 2048),
    (1, 4096),
    (1, 8192),
    (2, 2048),
    (4, 1024),
    (8, 512),
    (8, 0),
)  # streams, bytes prefetched ahead
TRIALS = 3
# Bandwidth depends on the cores that the threads run on, by half on some virtual machines. A nap lets them move.
NAPS, NAP_SECONDS = 8, 0.1
ROUNDS = 20_000
DISTURBING_CORES = 0.6
SECONDS_TO_KEEP_DISTURBED = 600


def best_ns(pool: Pool, job: Job, trials: int) -> int:
    """A peak is the best that was seen: noise only ever slows a probe."""
    cursor = np.zeros(2, np.int64)
    table = pool.bind(np.array([job.words(pool.compiler.address(job.code), cursor, 1)]), np.zeros(1, np.int64))
    durations = []
    for _ in range(trials):
        start = perf_counter_ns()
        pool.run(table, timed=False)
        durations.append(perf_counter_ns() - start)
    return min(durations)


def sweep_bytes() -> int:
    """A buffer of this size pushes everything else out of the caches."""
    return min(max(LEAST_BUFFER_BYTES, TIMES_THE_CACHE * (this_machine().cache_bytes or 0)), free_memory() // 2)


def measure_peaks(_link: Link, threads: int) -> Peaks:
    target, chunks = host_target(), 16 * threads
    pool = Pool(compiler_for(target), threads)
    out = np.zeros((chunks, 32), np.float32)
    size = sweep_bytes()
    size -= size % (chunks * 4096)
    memory = np.ones(size, np.uint8)
    inputs = np.full(1024, 0.5, np.float32)
    reads = [probes.read_streams(memory, size, out, streams=n, ahead=ahead).split(chunks) for n, ahead in READ_PATTERNS]
    operations = 2 * probes.CHAINS * target.lanes * ROUNDS * chunks
    floats = probes.multiply_floats(inputs, ROUNDS, out).split(chunks)
    integers = probes.multiply_bytes(inputs, ROUNDS // 8, out).split(chunks)
    pool.compiler.prepare((job.code for job in (*reads, floats, integers)), silent)
    meter = SystemMeter()
    durations = []
    read = min(reads, key=lambda job: best_ns(pool, job, TRIALS))
    for _ in range(NAPS):
        sleep(NAP_SECONDS)
        durations.append([best_ns(pool, job, TRIALS) for job in (read, floats, integers)])
    read_ns, float_ns, integer_ns = map(min, zip(*durations, strict=True))
    peaks = Peaks(
        threads=threads,
        gb_s=round(size / read_ns, 2),
        gflop_s=round(operations / float_ns, 1),
        integer_gop_s=round(4 * operations / integer_ns, 1),
        buffer_bytes=size,
        measured=datetime.now().astimezone().isoformat(timespec="seconds"),
    )
    others_load = meter.sample().others_load or 0
    return replace(peaks, disturbed=others_load > DISTURBING_CORES)


def cache_path(threads: int) -> Path:
    return cache_folder("peaks") / f"{digest((this_machine(), host_target().name))}-{threads}.json"


def known_peaks(threads: int) -> Peaks | None:
    try:
        path = cache_path(threads)
        peaks = msgspec.json.decode(path.read_bytes(), type=Peaks)
        return None if peaks.disturbed and time() - path.stat().st_mtime > SECONDS_TO_KEEP_DISTURBED else peaks
    except (OSError, ValueError):
        return None


def peaks_for(threads: int, progress: Progress, *, again: bool = False) -> Peaks:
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
