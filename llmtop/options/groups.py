"""Groups of options that several commands share. Each group reaches its command as one typed argument.

    @click.command()
    @model_argument
    @gate_options
    @report_output_options
    def example(model: str, gates: Gates, output: Output) -> int: ...

Each group is parsed and checked once, before the command runs, and apart from the other groups.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

from llmtop.engine.analysis.gates import GATES
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.redaction import hide
from llmtop.exports import PROFILE_EXPORTS
from llmtop.options.table import Decorator, Option, choice, declare, select
from llmtop.options.values import PATH, Number
from llmtop.output.destination import choose_output
from llmtop.requests import RunOptions, parse_run_options

COMMON_FORMATS = ("text", "json", "csv", "markdown", "html")


class Gates(NamedTuple):
    """The limits of the --assert-* options that were given, by the name of the gate."""

    limits: Mapping[str, float]


class Looks(NamedTuple):
    """How the dashboard is to look. An option that was not given is None."""

    baseline: str | None = None  # the path of a recording
    theme: str | None = None


def group(argument: str, parse: Callable[..., object], table: Mapping[str, Option]) -> Decorator:
    """Return a decorator that adds the table's options to a command, and passes them to it as one `argument`.

    `parse` makes that argument. Its keywords are the options that were given, in the order of the command line.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_group(**values: Any) -> Any:
            own = {name: value for name, value in values.items() if name in table and value is not None}
            others = {name: value for name, value in values.items() if name not in table}
            return command(**others, **{argument: parse(**own)})

        return declare(table)(with_group)

    return decorate


def parse_optional_model(model: str = "", named_model: str = "") -> str | None:
    """Return the model, whether it was given as an argument or with -m."""
    if model and named_model:
        raise click.UsageError("Give one model: a GGUF file, or `demo`.")
    return model or named_model or None


def require_model(model: str | None) -> str:
    """Return the model, and refuse a command line that names none."""
    if model is None:
        raise click.UsageError("Give one model: a GGUF file, or `demo`.")
    return model


def parse_model(model: str = "", named_model: str = "") -> str:
    return require_model(parse_optional_model(model, named_model))


def parse_run_flags(**flags: Any) -> RunOptions:
    """Parse the flags as the keywords of the Python API. The text of a prompt file becomes the prompt."""
    if "prompt_file" in flags:
        if "prompt" in flags:
            raise InputError("--prompt and --prompt-file each set the prompt. Give only one.")
        flags["prompt"] = flags.pop("prompt_file")
    run = parse_run_options(flags)
    hide(run.load.prompt or "")  # the message of an exception could quote it
    return run


def run_options(*names: str) -> Decorator:
    """Add these options from `OPTIONS`. The command gets `run: RunOptions`."""
    return group("run", parse_run_flags, select(*names))


def output_options(formats: tuple[str, ...] = COMMON_FORMATS, *, has_summary: bool = False) -> Decorator:
    """Add --format and -o, and --full for a report that has a summary. The command gets `output: Output`."""
    table = {
        "form": Option("--format", choice(*formats), f"[{'|'.join(formats)}]", "Default: text."),
        "path": Option(
            "-o --output", click.Path(path_type=Path), "FILE", "Write to a file; its extension sets the format."
        ),
    }
    if has_summary:
        table["full"] = Option("--full", None, "", "Print the whole report, and not only its summary.")
    return group("output", functools.partial(choose_output, formats), table)


def gate_table() -> dict[str, Option]:
    """Return an --assert-* option for each gate."""
    table = {}
    for name, gate in GATES.items():
        bound = "at least" if gate.comparison == ">=" else "at most"
        text = f"Fail unless the {gate.meaning} is {bound} this."
        table[f"assert_{name}"] = Option(f"--assert-{name}", Number(0), gate.unit.upper(), text)
    return table


def parse_gates(**flags: float) -> Gates:
    return Gates({name: flags[f"assert_{name}"] for name in GATES if f"assert_{name}" in flags})


MODEL_OPTIONS = {
    "model": Option("", PATH, "", ""),
    "named_model": Option("-m --model", PATH, "MODEL", "Another way to give MODEL."),
}
LOOKS_OPTIONS = {
    "baseline": Option("--baseline", PATH, "FILE", "A recording to show each stage's change against."),
    "theme": Option("--theme", choice("dark", "light"), "[dark|light]", "Default: dark."),
}

model_argument = group("model", parse_model, MODEL_OPTIONS)  # gives `model: str`
optional_model_argument = group("model", parse_optional_model, MODEL_OPTIONS)  # gives `model: str | None`
report_output_options = output_options((*COMMON_FORMATS, *PROFILE_EXPORTS), has_summary=True)  # gives `output: Output`
gate_options = group("gates", parse_gates, gate_table())  # gives `gates: Gates`
looks_options = group("looks", Looks, LOOKS_OPTIONS)  # gives `looks: Looks`
named_models_option = click.option(  # gives `named_models: tuple[str, ...]`, for a command that takes several
    "-m", "--model", "named_models", multiple=True, type=PATH, metavar="MODEL", help="Another way to give a MODEL."
)
