"""From options, as the command line and the Python API both name them, to a checked request."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import msgspec

from engine.errors import InputError
from engine.profiling.spec import RunSpec
from engine.settings import Load, Sampling, Settings

T = TypeVar("T", bound=msgspec.Struct)
FilePath = str | os.PathLike[str]
PROMPT_OPTIONS = ("prompt", "ids", "prompt_tokens")


class Options(TypedDict, total=False):
    """What to run and how. Each means what the flag of that name does."""

    engine: str
    threads: int
    context: int
    batch: int
    flash_attention: bool
    cache_type: str
    kernels: str
    gpu_layers: int
    trace_every: int
    delay: tuple[str, float]
    library: FilePath
    prompt: str
    ids: Sequence[int]
    prompt_tokens: int
    audio: FilePath
    language: str
    raw: bool
    tokens: int
    depth: int
    warmup: int
    runs: int
    top: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    record: FilePath
    measure_peaks: bool


def checked(kind: type[T], options: Mapping[str, Any]) -> T:
    given = {name: options[name] for name in kind.__struct_fields__ if options.get(name) is not None}
    try:
        return msgspec.convert({k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}, kind)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise InputError(
            f"The option {name.strip('`')} cannot be used: {problem.lower()}. Give another value."
        ) from None


def make_load(options: Mapping[str, Any]) -> Load:
    if len(given := [f"--{name}".replace("_", "-") for name in PROMPT_OPTIONS if options.get(name) is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each set the prompt. Give only one.")
    if options.get("language") and not options.get("audio"):
        raise InputError("--language is for speech. Add --audio FILE, or leave it out.")
    load = checked(Load, {**options, "sampling": checked(Sampling, options)})
    try:
        (load.prompt or "").encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8. Give it in that encoding.") from None
    return load


def make_run_spec(model: FilePath, options: Mapping[str, Any], *, interactive: bool = False) -> RunSpec:
    if unknown := options.keys() - Options.__optional_keys__:
        raise InputError(f"There is no option {min(unknown)}. Choose from {', '.join(Options.__annotations__)}.")
    settings = checked(
        Settings, {**options, "engine": options.get("engine") or os.environ.get("LLMTOP_ENGINE") or None}
    )
    record = Path(options["record"]).expanduser() if options.get("record") else None
    return RunSpec(
        os.fspath(model), settings, make_load(options), record, bool(options.get("measure_peaks")), interactive
    )
