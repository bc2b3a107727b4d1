"""Naive attention on BLAS against the engine's tiled kernel, in float32."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from threadpoolctl import threadpool_limits

from llmtop.engine.common.child import Link
from llmtop.engine.kernels.attention import TILE, attention, naive_attention
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.kv_cache import kv_store
from llmtop.engine.kernels.pool import Pool
from llmtop.engine.kernels.program import Program
from llmtop.engine.kernels.tape import Tape, TapeSetup
from llmtop.engine.machine.facts import this_machine

SETTLE_SECONDS = 0.02  # for the other side's idle threads to stop spinning


class Scenario(NamedTuple):
    """The shape of one attention problem. The queries are the last of the `keys` positions."""

    name: str
    queries: int
    keys: int
    batch: int = 1
    heads: int = 8
    kv_heads: int = 8
    key_size: int = 64
    value_size: int = 64
    causal: bool = True
    tile: int = TILE

    @property
    def shape(self) -> str:
        """The sizes as the table shows them: batch×heads/KV heads, and then queries×keys×head size."""
        sizes = str(self.key_size) if self.key_size == self.value_size else f"{self.key_size}/{self.value_size}"
        return f"{self.batch}×{self.heads}/{self.kv_heads} {self.queries}×{self.keys}×{sizes}"

    def causal_mask(self) -> np.ndarray | None:
        """Returns [queries, keys], which is true where a key is hidden from a query, or None if none is."""
        if not self.causal or self.queries == 1:
            return None
        query_positions = np.arange(self.keys - self.queries, self.keys)
        return np.arange(self.keys) > query_positions[:, None]


SCENARIOS = [
    Scenario("chat prompt", queries=256, keys=256),
    Scenario("long prefill", queries=2048, keys=2048),
    Scenario("decode", queries=1, keys=2048),
    Scenario("GQA decode", queries=1, keys=4096, kv_heads=2),
    Scenario("MQA decode", queries=1, keys=4096, kv_heads=1),
    Scenario("batched prefill", queries=256, keys=256, batch=4),
    Scenario("cached cross-attention", queries=64, keys=1024),
    Scenario("wide head", queries=1024, keys=1024, key_size=128, value_size=128),
    Scenario("odd sizes", queries=512, keys=512, heads=4, kv_heads=2, key_size=80, value_size=96),
]
SWEEPS = [
    *(Scenario(f"length {n}", queries=n, keys=n, causal=False) for n in (128, 256, 512, 1024, 2048, 4096)),
    *(
        Scenario(f"head size {n}", queries=1024, keys=1024, key_size=n, value_size=n, causal=False)
        for n in (32, 64, 128)
    ),
    *(Scenario(f"tile {n}", queries=1024, keys=1024, causal=False, tile=n) for n in (16, 32, 64, 128, 256)),
]


class Timing(Struct):
    """Both ways of computing attention, measured in one scenario."""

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
    """The result of `micro attention`, which is also its JSON format."""

    engine: str
    threads: int
    processor: str
    runs: int
    results: list[Timing]


def least_ms(run: Callable[[], object], runs: int) -> float:
    """Returns the shortest of some runs, after one more that warms up."""
    time.sleep(SETTLE_SECONDS)
    durations = []
    for _ in range(runs + 1):
        start = time.perf_counter_ns()
        run()
        durations.append(time.perf_counter_ns() - start)
    return min(durations[1:]) / 1e6


def time_scenario(case: Scenario, pool: Pool, runs: int) -> Timing:
    """Times both ways on the same random inputs, and compares their outputs."""
    # The sequences of a batch are independent, as heads are, so they are laid side by side as more heads.
    heads = case.batch * case.heads
    kv_heads = case.batch * case.kv_heads
    random = np.random.default_rng(0)
    q = random.standard_normal((case.queries, heads * case.key_size), np.float32)
    k = random.standard_normal((case.keys, kv_heads * case.key_size), np.float32)
    v = random.standard_normal((case.keys, kv_heads * case.value_size), np.float32)
    scale = case.key_size**-0.5

    # One tape fills the KV cache, and is not timed. The other holds attention alone.
    plan = TapeSetup(pool.compiler.target, pool.threads, case.keys, cache_type=np.float32)
    filling = Tape(plan, case.keys)
    tape = Tape(plan, case.queries)
    cache = kv_store(filling, k, v, kv_heads)
    filling.operations[0].reference(0, case.keys)
    out = attention(tape, q, cache, scale, length=None if case.causal else case.keys, tile=case.tile)
    operation = tape.operations[0]
    program = Program(tape.operations, pool, {operation.stage.identity: 0}, np.zeros(1, np.int64))

    mask = case.causal_mask()
    keys, values = map(np.ascontiguousarray, cache.read(0, case.keys))
    first_position = case.keys - case.queries
    naive_ms = least_ms(lambda: naive_attention(q, keys, values, scale, mask, None), runs)
    tiled_ms = least_ms(lambda: program.run(first_position, case.queries), runs)

    pairs = case.queries * case.keys
    visible_pairs = pairs if mask is None else pairs - int(mask.sum())
    flops = 2 * heads * (case.key_size + case.value_size) * visible_pairs  # A multiply-add counts as two.
    return Timing(
        name=case.name,
        shape=case.shape,
        causal=case.causal,
        naive_ms=naive_ms,
        tiled_ms=tiled_ms,
        speedup=naive_ms / tiled_ms,
        naive_gflop_s=flops / naive_ms / 1e6,
        tiled_gflop_s=flops / tiled_ms / 1e6,
        naive_scratch_bytes=q.itemsize * heads * pairs,
        tiled_scratch_bytes=tape.scratch_bytes - out.nbytes + pool.threads * operation.jobs[0].scratch_bytes,
        largest_difference=float(np.abs(out - naive_attention(q, keys, values, scale, mask, None)).max()),
    )


def time_attention(link: Link, threads: int, runs: int, with_sweeps: bool) -> Timings:
    """Times every scenario, with as many threads for BLAS as for the kernel. It runs in a child process."""
    pool = Pool(compiler_for(host_target()), threads)
    cases = SCENARIOS + SWEEPS if with_sweeps else SCENARIOS
    results = []
    threadpool_limits(threads)
    for done, case in enumerate(cases):
        link.progress("Timing attention", done, len(cases))
        results.append(time_scenario(case, pool, runs))
    return Timings(f"numpy {pool.compiler.target.name}", threads, this_machine().processor, runs, results)
