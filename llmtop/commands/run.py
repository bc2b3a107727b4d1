"""llmtop run"""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from llmtop.commands.watching import Watch, watch, watch_options
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.session import Session
from llmtop.options.help import Command
from llmtop.output.terminal import progress_bar


def print_variables(folder: Path | None) -> None:
    """Print what puts the probe into a program that something else starts. With a folder, install it there."""
    from llmtop.engine.probe.build import can_be_preloaded, install_probe, probe_library

    if sys.platform != "linux":
        raise InputError("The probe needs Linux. Here `llmtop attach` shows what can be seen from outside.")
    with progress_bar() as progress:
        library = install_probe(folder, progress) if folder else probe_library(progress)
    if not can_be_preloaded(library):
        raise InputError(f"LD_PRELOAD cannot hold the space or colon in {library}. Set LLMTOP_CACHE to another folder.")
    print(f"LD_PRELOAD={library}")


def start_program(
    command: Sequence[str], options: Watch, progress: Progress, *, has_input: bool, holds_signals: bool = True
) -> Session:
    """Start a program with the probe inside."""
    from llmtop.engine.watch.launch import start_watched

    program, worker = start_watched(
        command,
        options.record,
        progress,
        has_input=has_input,
        step_every=options.trace_every,
        redact=options.redact,
        shows_prompts=options.show_prompts,
        holds_signals=holds_signals,
    )
    return Session(worker, program, options.duration, for_report=options.needs_report)


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
@click.option("--print-env", is_flag=True, help="Print the variables that put the probe into a service or a container.")
@click.option(
    "--install-probe",
    "probe_folder",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Put the probe there for a service, and print its variables. This is safe while the service runs.",
)
@watch_options
def run(command: tuple[str, ...], print_env: bool, probe_folder: Path | None, options: Watch) -> int:
    """Start a server with the probe inside, and see every wait and stage.

    COMMAND is any program that uses ggml as a shared library. Its clients use it as always, and quitting stops it.
    With no terminal, or with --format, -o or --no-dashboard, a report is printed when the program exits, the duration
    is over, or you press Ctrl-C.

    \b
    Examples:
      llmtop run -- llama-server -m model.gguf
      llmtop run -- ollama serve
      llmtop run --record old.json --no-dashboard -- llama-bench -m model.gguf
    """
    if print_env or probe_folder:
        is_watched = options.record or options.gates.limits or options.duration or options.trace_every
        if command or is_watched or options.redact or options.output.is_chosen:
            option = "--install-probe" if probe_folder else "--print-env"
            raise click.UsageError(f"{option} starts nothing. Give it alone.")
        print_variables(probe_folder)
        return 0
    if not command:
        raise click.UsageError("Give the program to start after --, as in: llmtop run -- llama-server -m model.gguf.")
    options.check()

    with progress_bar() as progress:
        session = start_program(command, options, progress, has_input=not options.has_dashboard)
    return watch(session, options)
