"""A model's matrix products alone, on its real weights: with them in cache, and with the cache swept first."""

import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from llmtop.engine.common.child import Link
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.backends.numpy_backend import NumpyBackend
from llmtop.engine.inference.profiling.finite import are_usable, locate
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.kernels import probes
from llmtop.engine.kernels.pool import Pool
from llmtop.engine.kernels.program import Program
from llmtop.engine.kernels.tape import Operation, Tape
from llmtop.engine.machine.facts import this_machine
from llmtop.engine.meters.peaks import durations_ns, sweep_bytes
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.records.steps import NotFinite


class Product(Struct):
    """The time of one part of the model, with its weights either in the processor's cache or out of it."""

    name: str
    cache: str  # "in" or "out"
    fits_in_cache: bool | None
    weight_mb: float  # counted
    mmacs: float  # counted
    ms: float
    mmac_s: float
    gb_s: float
    tok_s: float | None  # that the whole forward pass implies


class Products(Struct):
    """The result of `micro matmul`, which is also its JSON format."""

    model: str
    engine: str
    threads: int
    processor: str
    results: list[Product]
    not_finite: NotFinite | None = None


def parts_of(tape: Tape) -> dict[str, list[Operation]]:
    """Returns the operations to time, by name: the head, the first layer's MLP and attention, and the whole pass."""
    products = [operation for operation in tape.operations if operation.stage.matmul]
    parts = {"head": [operation for operation in products if operation.stage.group == "head"]}
    for group, name in (("mlp", "one layer's MLP"), ("attn", "one layer's attention")):
        own = [operation for operation in products if operation.stage.group == group]
        parts[name] = [operation for operation in own if operation.stage.layer == own[0].stage.layer]
    parts["forward pass"] = tape.operations
    return {name: operations for name, operations in parts.items() if operations}


def median_ms(run: Callable[[], None], before: Callable[[], object], runs: int) -> float:
    """Returns the median time of `run`. `before` prepares the cache for each run, and is not timed."""
    durations = []
    for _ in range(runs):
        before()
        start = perf_counter_ns()
        run()
        durations.append(perf_counter_ns() - start)
    return statistics.median(durations) / 1e6


def cache_sweeper(pool: Pool) -> Callable[[], object]:
    """Returns a function that pushes the weights out of every core's cache, by reading a larger buffer."""
    buffer = np.ones(sweep_bytes(), np.uint8)
    sums = np.zeros((16 * pool.threads, 32), np.float32)  # one row for each chunk of the job
    job = probes.read_streams(buffer, len(buffer), sums, streams=4, ahead=512).split(len(sums))
    return partial(durations_ns, pool, job, 1)


def time_products(link: Link, request: RunSpec, runs: int) -> Products:
    """Times each part of a model on the numpy engine, for one token. It runs in a child process."""
    file = ModelFile(resolve(request.model, link.progress))
    backend = open_backend(file, replace(request.settings, engine="numpy"), 1, link.progress)
    assert isinstance(backend, NumpyBackend)
    not_finite = None if are_usable(backend.forward([0])) else locate(backend, [0], 0)
    backend.clear()
    backend.forward([0])  # leaves real activations in every input
    tape = backend.last
    pool = backend.running_pool()
    cache_bytes = this_machine().cache_bytes
    sweep = cache_sweeper(pool)
    parts = parts_of(tape)
    results = []
    for done, (name, operations) in enumerate(parts.items()):
        link.progress("Timing the products", done, len(parts))
        costs = [operation.stage.cost for operation in operations if operation.stage.matmul]
        weight_bytes = sum(cost.bytes.fixed for cost in costs)
        macs = sum(cost.flops.fixed + cost.flops.per_token for cost in costs) / 2
        run = partial(Program(operations, pool, backend.slots, backend.times).run, 0, 1)
        for cache, before in (("in", run), ("out", sweep)):
            ms = median_ms(run, before, runs)
            product = Product(
                name=name,
                cache=cache,
                fits_in_cache=weight_bytes < cache_bytes if cache_bytes else None,
                weight_mb=weight_bytes / 1e6,
                mmacs=macs / 1e6,
                ms=ms,
                mmac_s=macs / ms / 1e3,
                gb_s=weight_bytes / ms / 1e6,
                tok_s=1000 / ms if operations is tape.operations else None,
            )
            results.append(product)
    return Products(file.name, backend.info.title, pool.threads, this_machine().processor, results, not_finite)
