"""Naive attention on BLAS against the engine's tiled kernel, in float32."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from threadpoolctl import threadpool_limits

from engine.child import Link
from engine.inference.kernels.attention import TILE, attention, naive_attention
from engine.inference.kernels.codegen.compiler import compiler_for
from engine.inference.kernels.codegen.target import host_target
from engine.inference.kernels.kv_cache import kv_store
from engine.inference.kernels.pool import Pool
from engine.inference.kernels.program import Program
from engine.inference.kernels.tape import Plan, Tape
from engine.machine import this_machine

SETTLE_SECONDS = 0.02  # for the other side's idle threads to stop spinning


class Scenario(NamedTuple):
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    causal: bool = True
    tile: int = TILE


SCENARIOS = [
    Scenario("chat prompt", 1, 8, 8, 256, 256, 64, 64),
    Scenario("long prefill", 1, 8, 8, 2048, 2048, 64, 64),
    Scenario("decode", 1, 8, 8, 1, 2048, 64, 64),
    Scenario("GQA decode", 1, 8, 2, 1, 4096, 64, 64),
    Scenario("MQA decode", 1, 8, 1, 1, 4096, 64, 64),
    Scenario("batched prefill", 4, 8, 8, 256, 256, 64, 64),
    Scenario("cached cross-attention", 1, 8, 8, 64, 1024, 64, 64),
    Scenario("wide head", 1, 8, 8, 1024, 1024, 128, 128),
    Scenario("odd sizes", 1, 4, 2, 512, 512, 80, 96),
]
SWEEPS = [
    *(Scenario(f"length {n}", 1, 8, 8, n, n, 64, 64, False) for n in (128, 256, 512, 1024, 2048, 4096)),
    *(Scenario(f"head size {n}", 1, 8, 8, 1024, 1024, n, n, False) for n in (32, 64, 128)),
    *(Scenario(f"tile {n}", 1, 8, 8, 1024, 1024, 64, 64, False, n) for n in (16, 32, 64, 128, 256)),
]


class Timing(Struct):
    name: str
    shape: str
    causal: bool
    naive_ms: float
    tiled_ms: float
    speedup: float
    naive_gflop_s: float  # masked work is not counted, on either side
    tiled_gflop_s: float
    naive_scratch_bytes: int  # counted: all scores
    tiled_scratch_bytes: int
    largest_difference: float


class Timings(Struct):
    engine: str
    threads: int
    processor: str
    runs: int
    results: list[Timing]


def least_ms(run: Callable[[], object], runs: int) -> float:
    time.sleep(SETTLE_SECONDS)
    durations = []
    for _ in range(runs + 1):
        start = time.perf_counter_ns()
        run()
        durations.append(time.perf_counter_ns() - start)
    return min(durations[1:]) / 1e6


def time_scenario(case: Scenario, pool: Pool, runs: int) -> Timing:
    """The sequences of a batch are independent, as heads are, so they are laid side by side as more heads."""
    heads = case.batch * case.heads
    kv_heads = case.batch * case.kv_heads
    random = np.random.default_rng(0)
    q = random.standard_normal((case.queries, heads * case.key_size), np.float32)
    k, v = (
        random.standard_normal((case.keys, kv_heads * size), np.float32) for size in (case.key_size, case.value_size)
    )
    plan = Plan(pool.compiler.target, pool.threads, case.keys, cache_type=np.float32)
    scale = case.key_size**-0.5
    position = case.keys - case.queries
    filling, tape = Tape(plan, case.keys), Tape(plan, case.queries)
    cache = kv_store(filling, k, v, kv_heads)
    filling.operations[0].reference(0, case.keys)
    out = attention(tape, q, cache, scale, length=None if case.causal else case.keys, tile=case.tile)
    program = Program(tape.operations, pool, {tape.operations[0].stage.identity: 0}, np.zeros(1, np.int64))
    hidden = (
        np.arange(case.keys) > np.arange(position, case.keys)[:, None] if case.causal and case.queries > 1 else None
    )
    keys, values = map(np.ascontiguousarray, cache.read(0, case.keys))
    naive_ms = least_ms(lambda: naive_attention(q, keys, values, scale, hidden, None), runs)
    tiled_ms = least_ms(lambda: program.run(position, case.queries), runs)
    pairs = case.queries * case.keys
    flops = 2 * heads * (case.key_size + case.value_size) * (pairs - (0 if hidden is None else int(hidden.sum())))
    sizes = f"{case.key_size}" + (f"/{case.value_size}" if case.key_size != case.value_size else "")
    return Timing(
        case.name,
        f"{case.batch}×{case.heads}/{case.kv_heads} {case.queries}×{case.keys}×{sizes}",
        case.causal,
        naive_ms,
        tiled_ms,
        naive_ms / tiled_ms,
        flops / naive_ms / 1e6,
        flops / tiled_ms / 1e6,
        naive_scratch_bytes=4 * heads * pairs,
        tiled_scratch_bytes=tape.scratch_bytes - out.nbytes + pool.threads * tape.operations[0].jobs[0].scratch_bytes,
        largest_difference=float(np.abs(out - naive_attention(q, keys, values, scale, hidden, None)).max()),
    )


def time_attention(link: Link, threads: int, runs: int, with_sweeps: bool) -> Timings:
    pool = Pool(compiler_for(host_target()), threads)
    cases = SCENARIOS + SWEEPS * with_sweeps
    results = []
    threadpool_limits(threads)
    for done, case in enumerate(cases):
        link.progress("Timing attention", done, len(cases))
        results.append(time_scenario(case, pool, runs))
    return Timings(f"numpy {pool.compiler.target.name}", threads, this_machine().processor, runs, results)
