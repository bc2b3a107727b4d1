"""From options, as the command line and the Python API both name them, to typed and checked structs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

import msgspec

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import GPU_LAYER_WORDS, Load, Sampling, Settings
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.sizes import expand_size

T = TypeVar("T", bound=msgspec.Struct)
FilePath = str | os.PathLike[str]
PROMPT_OPTIONS = ("prompt", "ids", "prompt_tokens")
TOKEN_COUNTS = ("context", "batch", "prompt_tokens", "tokens", "depth")
LLAMA_CPP_OPTIONS = ("library", "gpu_layers", "rpc")  # Only that engine has them.


class Options(TypedDict, total=False):
    """What to run and how. Each means what the flag of that name does. A count of tokens may be a size such as "8k"."""

    engine: str
    threads: int
    context: int | str
    batch: int | str
    flash_attention: bool
    cache_type: str
    kernels: str
    gpu_layers: int | Literal["all", "auto"]
    trace_every: int
    delay: tuple[str, float]
    library: FilePath
    rpc: str
    skip_memory_check: bool
    prompt: str
    ids: Sequence[int]
    prompt_tokens: int | str
    audio: FilePath
    language: str
    raw: bool
    tokens: int | str
    depth: int | str
    warmup: int
    runs: int
    top: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    record: FilePath
    redact: bool
    measure_peaks: bool


class RunOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How to run a model, and what to give it. What the user left out has the default of `Settings` or `Load`."""

    settings: Settings
    load: Load
    record: Path | None
    measure_peaks: bool
    flags: tuple[str, ...]  # the long flags of the options that were given, for messages
    redact: bool = False

    def spec(self, model: FilePath, *, interactive: bool = False) -> RunSpec:
        """Return the request to run `model` in this way."""
        return RunSpec(
            model=os.fspath(model),
            settings=self.settings,
            load=self.load,
            record=self.record,
            measure_peaks=self.measure_peaks,
            interactive=interactive,
            redact=self.redact,
        )

    def with_load(self, load: Load) -> "RunOptions":
        """Return these options with another load."""
        return msgspec.structs.replace(self, load=load)

    def refuse_for_recording(self) -> None:
        """Refuse all but a request to redact, for a command that was given a recording in place of a model."""
        allowed = ("--redact", "--record") if self.redact else ("--redact",)
        if refused := [flag for flag in self.flags if flag not in allowed]:
            remedy = "Add --redact for a redacted copy" if refused[0] == "--record" else "Leave it out"
            raise InputError(f"{refused[0]} cannot change a recording. {remedy}, or give a model.")


def flag_of(keyword: str) -> str:
    """Return the long flag that means the same as a keyword of the Python API."""
    if keyword == "flash_attention":
        return "--flash-attn"
    return "--" + keyword.replace("_", "-")


def checked(kind: type[T], options: Mapping[str, Any]) -> T:
    """Build a struct from the options that name its fields, and check their types and ranges."""
    fields = {}
    for name in kind.__struct_fields__:
        value = options.get(name)
        if value is not None:
            fields[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise InputError(
            f"The option {name.strip('`')} cannot be used: {problem.lower()}. Give another value."
        ) from None


def gpu_layer_count(given: object) -> int:
    """Return the number that `Settings` holds for a value of --gpu-layers."""
    if isinstance(given, int):
        return given
    if isinstance(given, str) and given in GPU_LAYER_WORDS:
        return GPU_LAYER_WORDS[given]
    raise InputError(f"The option gpu_layers cannot be {given!r}. Give a whole number, 'all' or 'auto'.")


def make_load(options: Mapping[str, Any]) -> Load:
    """Build what a model is given, and refuse options that contradict each other."""
    prompt_flags = [flag_of(name) for name in PROMPT_OPTIONS if name in options]
    if len(prompt_flags) > 1:
        raise InputError(f"{' and '.join(prompt_flags)} each set the prompt. Give only one.")
    if options.get("language") and not options.get("audio"):
        raise InputError("--language is for speech. Add --audio FILE, or leave it out.")
    load = checked(Load, {**options, "sampling": checked(Sampling, options)})
    try:
        (load.prompt or "").encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8. Give it in that encoding.") from None
    return load


def chosen_engine(options: Mapping[str, Any]) -> str | None:
    """Give the engine that was named, or that the other options need. None stands for the default."""
    if engine := options.get("engine"):
        return str(engine)
    if any(options.get(name) for name in LLAMA_CPP_OPTIONS):
        return "llama.cpp"
    return os.environ.get("LLMTOP_ENGINE") or None


def parse_run_options(keywords: Mapping[str, Any]) -> RunOptions:
    """Check the keywords of `Options`, and sort them into structs. A value of None counts as left out."""
    options = {name: value for name, value in keywords.items() if value is not None}
    if unknown := options.keys() - Options.__optional_keys__:
        raise InputError(f"There is no option {min(unknown)}. Choose from {', '.join(Options.__annotations__)}.")
    for name in options.keys() & TOKEN_COUNTS:
        options[name] = expand_size(options[name])
    engine = chosen_engine(options)
    gpu_layers = gpu_layer_count(options.get("gpu_layers", "auto" if options.get("rpc") else 0))
    return RunOptions(
        settings=checked(Settings, {**options, "engine": engine, "gpu_layers": gpu_layers}),
        load=make_load(options),
        record=Path(options["record"]).expanduser() if options.get("record") else None,
        measure_peaks=bool(options.get("measure_peaks")),
        redact=bool(options.get("redact")),
        flags=tuple(flag_of(name) for name in options),
    )


def make_run_spec(model: FilePath, keywords: Mapping[str, Any], *, interactive: bool = False) -> RunSpec:
    """Return the request to run `model` with the keywords of `Options`."""
    return parse_run_options(keywords).spec(model, interactive=interactive)
