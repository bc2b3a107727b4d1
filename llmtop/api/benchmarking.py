"""`llmtop.bench`: compares models, settings or servers from Python."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from llmtop.commands.bench_models import compare
from llmtop.commands.bench_request import BENCH_OPTIONS, Comparison
from llmtop.engine.bench.axes import AXIS_OPTIONS, LOAD_AXES, Value
from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import DEFAULT_BENCH_TIMEOUT
from llmtop.options.keywords import check_names, checked, checked_number, listed
from llmtop.options.traffic import TRAFFIC_OPTIONS, TrafficOptions
from llmtop.options.values import Number
from llmtop.requests import FilePath, parse_run_options

__all__ = ["Benchmark", "bench"]

COMMON_OPTIONS = (
    "context", "kernels", "trace_every", "tokens", "warmup", "runs", "audio", "language", "prompt", "skip_memory_check",
    "record",
)  # fmt: skip


class BenchOptions(TypedDict, total=False):
    """What to run and how. An option that takes a list makes a cell of each value."""

    engine: str | Sequence[str]
    library: FilePath | Sequence[FilePath]
    threads: int | Sequence[int]
    depth: int | str | Sequence[int | str]
    prompt_tokens: int | str | Sequence[int | str]
    flash_attention: bool | Sequence[bool]
    cache_type: str | Sequence[str]
    batch: int | str | Sequence[int | str]
    gpu_layers: int | str | Sequence[int | str]
    delay: tuple[str, float] | Sequence[tuple[str, float] | None]
    context: int | str
    kernels: str
    trace_every: int
    tokens: int | str
    warmup: int
    runs: int
    audio: FilePath
    language: str
    prompt: str
    skip_memory_check: bool
    concurrency: int | Sequence[int]
    rate: float | Sequence[float]
    requests: int
    prompts: FilePath
    like: FilePath
    record: FilePath
    max_ttft: float
    max_tpot: float


def checked_value(name: str, given: object) -> Value:
    """Check one value of an axis as `llmtop.profile` would, and return it as a cell holds it."""
    run = parse_run_options({name: given})
    is_load = any(axis.name == name for axis in LOAD_AXES)
    value: Value = getattr(run.load if is_load else run.settings, name)
    return value


def axes_in(options: Mapping[str, Any]) -> dict[str, list[Value]]:
    """Return the values of each option in which cells can differ."""
    axes = {}
    for name in AXIS_OPTIONS:
        if options.get(name) is not None:
            axes[name] = [checked_value(name, value) for value in listed(name, options[name])]
            if not axes[name]:
                raise InputError(f"The option {name} has no values. Give at least one.")
    return axes


def bench(
    *models: FilePath | Sequence[FilePath],
    quality: bool = False,
    reference: FilePath | None = None,
    threshold: float | None = None,
    budget: float | None = None,
    timeout: float = DEFAULT_BENCH_TIMEOUT,
    llama_bench: FilePath | Sequence[FilePath] = (),
    ollama_model: str | Sequence[str] = (),
    served_model: str | Sequence[str] = (),
    api_key: str | Sequence[str | None] | None = None,
    **options: Unpack[BenchOptions],
) -> Benchmark:
    """Compare models and settings in interleaved runs, or send a load to servers, as `llmtop bench` does.

    >>> result = llmtop.bench("q8.gguf", "q4.gguf", threads=[2, 4], depth="2k")
    >>> result.results[result.leaders[0].fastest].model
    >>> llmtop.bench("http://127.0.0.1:8080", concurrency=[1, 4], max_ttft=1000).capacity

    Args:
        models: GGUF files, other names that the command line takes, or servers' URLs. A list of them works too.
        quality: Whether to add each model's KL divergence from `reference`, on the text of `prompt`.
        reference: The model that `quality` compares with. The default is the most precise file.
        threshold: Makes a gate of two cells, in which 0.05 fails a slowdown of 5%. See `Benchmark.outcome`.
        budget: The seconds for further rounds while noise hides a leader, or the seconds for a gate.
        timeout: The seconds that loading a model, one run or one request may take.
        llama_bench: Paths of llama-bench binaries, which run the models too.
        ollama_model: Names of models in the running Ollama, which are run too.
        served_model: The model to ask a server for, or one for each URL.
        api_key: The server's key, or one for each URL with None for no key. The default is the variable LLMTOP_API_KEY.
        options: `engine`, `library`, `threads`, `depth`, `prompt_tokens`, `flash_attention`, `cache_type`, `batch`,
            `gpu_layers` and `delay` each take a value or a list, and every combination becomes a cell. `runs`,
            `tokens`, `warmup`, `context`, `kernels`, `trace_every`, `audio`, `language`, `prompt` and
            `skip_memory_check` take one value. For URLs, `concurrency` and `rate` take a value or a list, and
            `requests`, `prompts`, `like`, `record`, `max_ttft` and `max_tpot` one value. Each means what the flag of
            that name does.

    Returns:
        The fields of `llmtop bench --format json`. A cell that failed has its cause in `error`.
    """
    check_names(options, (*AXIS_OPTIONS, *COMMON_OPTIONS, *TRAFFIC_OPTIONS))
    if threshold is not None:
        checked_number("threshold", threshold, Number(0))
    if not all(isinstance(key, str | None) for key in listed("api_key", api_key)):
        raise InputError("api_key takes a string, or a list with a string or None for each URL.")
    comparison = Comparison(
        models=[os.fspath(model) for given in models for model in listed("models", given)],
        axes=axes_in(options),
        run=parse_run_options({name: options.get(name) for name in COMMON_OPTIONS}),
        traffic=TrafficOptions(**checked(TRAFFIC_OPTIONS, **options)),
        threshold=threshold,
        api_key=api_key,
        **checked(
            BENCH_OPTIONS,
            binaries=llama_bench or None,
            ollama_models=ollama_model or None,
            served_models=served_model or None,
            timeout=timeout,
            budget=budget,
            quality=quality,
            reference=reference or None,
        ),
    )
    if comparison.is_of_servers():
        # Only a load test needs aiohttp, which is slow to import.
        from llmtop.commands.bench_url import make_plan
        from llmtop.engine.bench.servers import run_load_test

        result = run_load_test(make_plan(comparison), silent)
    else:
        result, _ = compare(comparison, silent)
    if result.interrupted:
        raise KeyboardInterrupt
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result
