"""llmtop MODEL and llmtop replay"""

from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from llmtop.commands.dashboard import pick_model, refuse_dashboard_options, show_dashboard, wants_dashboard
from llmtop.commands.reporting import print_report, suggest_a_proof, suggest_after_profile, suggest_after_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.garbage import collecting_rarely
from llmtop.options.groups import (
    Looks,
    looks_options,
    optional_model_argument,
    output_options,
    require_model,
    run_options,
)
from llmtop.options.help import Command
from llmtop.options.table import MEASUREMENT, focus_option, served_model_option
from llmtop.options.values import PATH, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import engine_flags
from llmtop.output.terminal import progress_bar, warn
from llmtop.recordings import names_a_recording, one_model_of, read, recording_of, reopen
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.tui.sources import Source


def open_source(name: str, run: RunOptions) -> "Source":
    """Return what feeds the dashboard: the replay of a recording, or a worker that runs a model."""
    if names_a_recording(name):
        from llmtop.tui.sources import Replay

        return Replay(reopen(name, run, warn))
    has_an_end = run.load.tokens is not None or run.load.audio is not None
    if has_an_end and run.load.runs is None:
        run = run.with_load(replace(run.load, runs=1))
    from llmtop.engine.inference.profiling.launch import start_worker

    # The worker starts now, and loads the model while numpy and Textual are imported.
    spec = run.spec(name, interactive=True)
    worker = start_worker(spec)
    with collecting_rarely():
        from llmtop.tui.sources import Live

    return Live.of_own_loop(spec, worker)


def profile_words(name: str, run: RunOptions) -> list[str]:
    """Give the command that reports on what the dashboard showed."""
    words = ["profile", as_argument(name)]
    if not names_a_recording(name):
        words += engine_flags(run.settings)
    return [*words, "--redact"] if run.redact else words


def attach_to_chosen(pid: str, run: RunOptions, focus: str | None, looks: Looks, output: Output) -> int:
    """Watch the server that was chosen in the picker."""
    from llmtop.commands.attach import attach_to
    from llmtop.commands.watching import Watch

    if flags := [flag for flag in run.flags if flag not in ("--record", "--redact")]:
        raise InputError(f"{flags[0]} cannot change a running server. Leave it out, or choose a model.")
    options = Watch(run.record, run.redact, focus=focus or "all", looks=looks, output=output)
    return attach_to(pid, options)


@click.command(cls=Command)
@optional_model_argument
@run_options(*MEASUREMENT)
@focus_option
@looks_options
@output_options(has_summary=True)
def live(model: str | None, run: RunOptions, focus: str | None, looks: Looks, output: Output) -> int:
    """The dashboard; the word `live` may be left out.

    With no -n it decodes run after run until you pause or quit. With no terminal, or with --format or -o, it prints
    the report of `llmtop profile`. With no MODEL it lists the running servers and the models on this machine.

    \b
    Examples:
      llmtop demo
      llmtop model.gguf -p "Why is the sky blue?" --record run.json
      llmtop model.gguf --engine llama.cpp --depth 4000 --baseline run.json
    """
    if wants_dashboard(output):
        choice = model or pick_model(looks)
        if choice is None:
            return 0
        if not isinstance(choice, str):
            return attach_to_chosen(str(choice.pid), run, focus, looks, output)
        return show_dashboard(open_source(choice, run), looks, focus=focus, next_words=profile_words(choice, run))

    model = require_model(model)
    refuse_dashboard_options(looks)
    output.refuse_to_overwrite(model, run.record)
    with progress_bar() as progress:
        recording = recording_of(model, run, progress, warn)
    suggest_after_profile(print_report(recording, output, focus=focus), recording, output, model, run)
    return 0


@click.command()
@click.argument("file", type=PATH)
@focus_option
@click.option("--speed", type=Number(1 / 16, 256), metavar="TIMES", help="Default: 1, as it was recorded.")
@served_model_option
@looks_options
def replay(file: str, focus: str | None, speed: float | None, served_model: str | None, looks: Looks) -> int:
    """The dashboard on a recording.

    \b
    Example:
      llmtop replay run.json --speed 0.25
    """
    output = Output()
    if not wants_dashboard(output):
        refuse_dashboard_options(looks, speed)
    recording = one_model_of(read(file, warn), served_model)
    if wants_dashboard(output):
        from llmtop.tui.sources import Replay

        source = Replay(recording, speed or 1.0)
        words = ["profile", as_argument(file)]
        return show_dashboard(source, looks, focus=focus, next_words=words, served_model=served_model)
    if not suggest_a_proof(print_report(recording, output, focus=focus), output, file):
        suggest_after_report(recording, output, saved=file, served_model=served_model)
    return 0
