"""llmtop info"""

import click
from msgspec.structs import asdict

from llmtop.engine.common.settings import Settings
from llmtop.options.groups import named_models_option, output_options, run_options
from llmtop.options.values import PATH
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument
from llmtop.sizes import memory_bytes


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


@click.command()
@click.argument("models", nargs=-1, type=PATH, metavar="MODEL...")
@named_models_option
@click.option("--memory", metavar="SIZE", help="The memory to fit in, such as 8G or 16GiB. Default: what is free.")
@run_options("context", "cache_type", "threads")
@output_options()
def info(
    models: tuple[str, ...], named_models: tuple[str, ...], memory: str | None, run: RunOptions, output: Output
) -> None:
    """What context costs, and how much fits, from the header alone.

    It also lists a model's tensors. Several models are shown side by side.

    \b
    Examples:
      llmtop info model.gguf --context 32k
      llmtop info model-Q4_K_M.gguf model-Q8_0.gguf --memory 8G
    """
    from llmtop.engine.analysis.info import SideBySide
    from llmtop.exports.info import context_rows, one_model, side_by_side
    from llmtop.operations.describing import describe_models

    models += named_models
    if not models or not all(models):
        raise click.UsageError("Give a model: a GGUF file, or `demo`.")
    budget = None if memory is None else memory_bytes(memory)
    output.refuse_to_overwrite(*models)
    with progress_bar() as progress:
        infos = describe_models(models, run.settings, budget, progress)
    arguments = [*map(as_argument, models), *flags_to_repeat(run.settings)]
    if len(infos) == 1:
        result = infos[0]
        output.emit(result, lambda: one_model(result), lambda: [asdict(tensor) for tensor in result.tensors])
        if result.architecture == "whisper":
            arguments += ["--audio", "FILE"]
        suggest(output, "measure its real speed", "profile", *arguments)
    else:
        output.emit(SideBySide(infos), lambda: side_by_side(infos), lambda: context_rows(infos))
        suggest(output, "measure which is fastest", "bench", *arguments)
