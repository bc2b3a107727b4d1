"""llmtop logits and llmtop tokenize"""

import click
from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.records.names import without_folders
from llmtop.exports.document import Lines
from llmtop.options.groups import model_argument, output_options, run_options
from llmtop.options.table import ENGINE, PROMPT, PROMPT_TEXT
from llmtop.output.destination import Output
from llmtop.output.next_command import engine_flags, suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument
from llmtop.tui.text import token_text

MOST_IDS_SUGGESTED = 12  # More would not fit on the line that names the next command.


@click.command()
@model_argument
@run_options(*ENGINE, *PROMPT, "audio", "top", "raw")
@output_options()
def logits(model: str, run: RunOptions, output: Output) -> None:
    """The likeliest next tokens after each position of a prompt.

    No chat template is used. Text gets a BOS token as llama.cpp adds it; --ids get none. A speech model
    first hears the first window of --audio.

    \b
    Examples:
      llmtop logits model.gguf -p "The capital of France is" --top 3
      llmtop logits model.gguf --ids 1,2,3 -o logits.json
    """
    from llmtop.engine.common.child import isolated
    from llmtop.engine.inference.profiling.logits import top_logits
    from llmtop.exports.logits import csv_rows, logits_table

    output.refuse_to_overwrite(model)
    if run.load.prompt is None and run.load.ids is None and run.load.prompt_tokens is None:
        raise InputError("There is no prompt. Give -p TEXT, -f FILE or --ids.")
    spec = run.with_load(replace(run.load, raw=True)).spec(model)
    with progress_bar() as progress:
        result = isolated(top_logits, spec, progress=progress)
    if result.not_finite:
        warn(result.not_finite.message)
    title = f"{without_folders(model)} on {result.engine}"
    output.emit(result, lambda: [logits_table(title, result)], lambda: csv_rows(result))
    suggest(output, "check the engine against a reference", "verify", as_argument(model), *engine_flags(run.settings))


@click.command()
@model_argument
@run_options(*PROMPT_TEXT, "raw", "engine", "library")
@output_options()
def tokenize(model: str, run: RunOptions, output: Output) -> None:
    """The token ids of a text, with BOS as llama.cpp adds it and no chat template.

    \b
    Example:
      llmtop tokenize model.gguf -p "Hello, world" --format json
    """
    from llmtop.engine.inference.backends import open_tokenizer
    from llmtop.engine.model.file import ModelFile
    from llmtop.engine.model.sources import resolve

    output.refuse_to_overwrite(model)
    text = run.load.prompt
    if text is None:
        raise InputError("There is no text. Give -p TEXT or -f FILE.")
    with progress_bar() as progress:
        tokenizer = open_tokenizer(ModelFile(resolve(model, progress)), run.settings)
    ids = tokenizer.encode(text)
    labels = [tokenizer.label(token) for token in ids]
    output.emit(
        {"ids": ids, "tokens": labels},
        lambda: [Lines("", [f"{token:>7}  {token_text(label)}" for token, label in zip(ids, labels, strict=True)])],
        lambda: [{"id": token, "text": label} for token, label in zip(ids, labels, strict=True)],
    )
    is_short = 0 < len(ids) <= MOST_IDS_SUGGESTED
    prompt = ["--ids", ",".join(map(str, ids))] if is_short else ["-p", "TEXT"]
    suggest(output, "see what the model predicts", "logits", as_argument(model), *prompt, *engine_flags(run.settings))
