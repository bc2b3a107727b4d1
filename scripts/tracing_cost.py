"""Measures what tracing costs `--engine llama.cpp`: python -m scripts.tracing_cost MODEL [THREADS] [ROUNDS]

The model is loaded twice: once with no callback at all, and once to trace every token. In each round both generate the
same tokens, in random order. As in a report, a token's time leaves out the summing of its stages, which comes after it.
"""

import random
import statistics
import sys
from pathlib import Path
from time import perf_counter_ns

from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.model.file import ModelFile

TOKENS = 32
DEFAULT_ROUNDS = 40


def token_ns(backend: Backend) -> float:
    """Give the median time of a token in one run."""
    traced = bool(backend.settings.trace_every)
    backend.clear()
    times = []
    for token in range(TOKENS):
        start = perf_counter_ns()
        backend.forward([token], traced=traced)
        times.append(perf_counter_ns() - start)
        if traced:
            backend.trace()
    backend.rest()
    return statistics.median(times)


def main(model: str, threads: str = "0", rounds: str = str(DEFAULT_ROUNDS)) -> None:
    """Run the rounds, and print the measured cost beside the estimate that a report gives."""
    file = ModelFile(Path(model))
    bare, traced = (
        open_backend(file, Settings(engine="llama.cpp", threads=int(threads), context=256, trace_every=every))
        for every in (0, 1)
    )
    for backend in (bare, traced):
        backend.compile(batches=False)
        token_ns(backend)

    times: dict[Backend, list[float]] = {bare: [], traced: []}
    for _ in range(int(rounds)):
        for backend in random.sample([bare, traced], 2):
            times[backend].append(token_ns(backend))
    costs = [1 - bare_ns / traced_ns for bare_ns, traced_ns in zip(times[bare], times[traced], strict=True)]
    low, median, high = statistics.quantiles(costs, n=4)
    traced_ns = statistics.median(times[traced])
    print(f"untraced {statistics.median(times[bare]) / 1e6:.3f} ms, traced {traced_ns / 1e6:.3f} ms a token")
    print(f"tracing costs {median:.2%} of tok/s (quartiles of {rounds} rounds: {low:.2%} to {high:.2%})")
    print(f"the timers alone, as a report gives them: {(traced.info.timer_ns or 0) / traced_ns:.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
