"""llmtop info"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Settings
from llmtop.options.groups import named_models_option, output_options, run_options
from llmtop.options.help import Command
from llmtop.options.values import PATH
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.recordings import read
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument
from llmtop.sizes import memory_bytes

if TYPE_CHECKING:
    from llmtop.engine.analysis.info import Info
    from llmtop.engine.records.recording import Recording


def describe_models(
    models: Sequence[str],
    settings: Settings,
    budget: int | None,
    progress: Progress,
    like: "Recording | None" = None,
    *,
    wants_all: bool = False,
) -> "list[Info]":
    """Describe each model at the same lengths of context, and against the same memory, so that they compare."""
    from llmtop.engine.analysis.context_cost import lengths_to_show
    from llmtop.engine.analysis.info import describe
    from llmtop.engine.analysis.prediction import Predictor
    from llmtop.engine.inference.backends.fitting import choose_context
    from llmtop.engine.machine.facts import default_threads, free_memory
    from llmtop.engine.meters.devices import list_gpus
    from llmtop.engine.meters.peaks import known_peaks
    from llmtop.engine.model.sources import is_link, open_headers
    from llmtop.engine.model.summary import describe_model
    from llmtop.engine.records.names import short_names, without_folders

    predictor = Predictor(like) if like else None
    files = []
    sources = []
    for model in models:
        opened = open_headers(model, progress, wants_all=wants_all)
        files += opened
        sources += [str(file.path) if len(opened) > 1 or is_link(model) else model for file in opened]
    contexts = [choose_context(file, settings.context, 1) for file in files]
    lengths = lengths_to_show(describe_model(file).trained_context for file in files)
    peaks = known_peaks(settings.threads or default_threads())
    names = short_names(sources) if len(sources) > 1 else [without_folders(sources[0])]
    free_bytes = free_memory()
    gpus = list_gpus()
    return [
        describe(
            file,
            context,
            settings.cache_type,
            free_bytes,
            peaks,
            gpus,
            other_lengths=[*lengths, *contexts],
            memory_bytes=budget,
            predictor=predictor,
            given_name=name.encode(errors="replace").decode(),  # A file's name need not be valid UTF-8.
        )
        for file, context, name in zip(files, contexts, names, strict=True)
    ]


def flags_to_repeat(settings: Settings) -> list[str]:
    """Give the flags with which the next command runs what was counted here."""
    flags = []
    if settings.threads:
        flags += ["-t", str(settings.threads)]
    if settings.cache_type != "f16":
        flags += ["--cache-type", settings.cache_type]
    if settings.cache_type not in ("f16", "f32"):  # The numpy engine has no quantized cache.
        flags += ["--engine", "llama.cpp"]
    return flags


@click.command(cls=Command)
@click.argument("models", nargs=-1, type=PATH, metavar="MODEL...")
@named_models_option
@click.option("--memory", metavar="SIZE", help="The memory to fit in, such as 8G or 16GiB. Default: what is free.")
@click.option("--like", type=PATH, metavar="RECORDING", help="Predict its speed from what this recording measured.")
@run_options("context", "cache_type", "threads")
@output_options()
def info(
    models: tuple[str, ...],
    named_models: tuple[str, ...],
    memory: str | None,
    like: str | None,
    run: RunOptions,
    output: Output,
) -> None:
    """Say whether a model fits, and how fast it would be.

    It reads only the header, also of a link or a Hugging Face repository. Several models are shown side by side.

    \b
    Examples:
      llmtop info model.gguf --context 32k
      llmtop info unsloth/Qwen3-8B-GGUF --memory 8G --like my-server.json
    """
    from llmtop.engine.analysis.info import SideBySide
    from llmtop.engine.model.sources import is_link
    from llmtop.exports.info import context_rows, one_model, side_by_side

    models += named_models
    if not models or not all(models):
        raise click.UsageError("Give a model: a GGUF file, or `demo`.")
    budget = None if memory is None else memory_bytes(memory)
    output.refuse_to_overwrite(*models, *filter(None, [like]))
    recording = read(like, warn) if like else None
    with progress_bar() as progress:
        infos = describe_models(models, run.settings, budget, progress, recording, wants_all=True)
    first = infos[0]
    if len(infos) == 1:
        output.emit(first, lambda: one_model(first), lambda: [asdict(tensor) for tensor in first.tensors])
    else:
        output.emit(SideBySide(infos), lambda: side_by_side(infos), lambda: context_rows(infos))
    arguments = [*map(as_argument, models), *flags_to_repeat(run.settings)]
    if any(map(is_link, models)) or len(infos) > len(models):
        return
    if len(infos) == 1:
        audio = ["--audio", "FILE"] if first.architecture == "whisper" else []
        suggest(output, "measure its real speed", "profile", *arguments, *audio)
    else:
        suggest(output, "measure which is fastest", "bench", *arguments)
