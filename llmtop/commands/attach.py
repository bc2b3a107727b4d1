"""llmtop attach"""

import click

from llmtop.commands.watching import Watch, watch, watch_options
from llmtop.engine.common.progress import Progress
from llmtop.engine.servers.keys import api_key_from
from llmtop.engine.session import Session
from llmtop.options.help import Command
from llmtop.options.table import api_key_option
from llmtop.output.terminal import progress_bar


def find_server(
    target: str | None, options: Watch, progress: Progress, key: str | None = None, *, measure_peaks: bool = False
) -> Session:
    """Start to watch a running server."""
    from llmtop.engine.watch.attach import AttachSpec, start_attached

    worker = start_attached(
        AttachSpec(
            target,
            api_key_from(key),
            options.record,
            measure_peaks,
            options.trace_every,
            options.redact,
            options.show_prompts,
        )
    )
    try:
        if options.has_dashboard:
            import llmtop.tui.app  # noqa: F401 (Textual is imported while the worker looks for the server)
        worker.answer(progress)
    except BaseException:
        worker.close()
        raise
    return Session(worker, None, options.duration, for_report=options.needs_report)


def attach_to(target: str | None, options: Watch, key: str | None = None, *, measure_peaks: bool = False) -> int:
    """Watch a running server, and return the exit code."""
    options.check()
    with progress_bar() as progress:
        session = find_server(target, options, progress, key, measure_peaks=measure_peaks)
    return watch(session, options)


@click.command(cls=Command)
@click.argument("target", required=False, metavar="[PID | URL]")
@api_key_option
@click.option("--measure-peaks", is_flag=True, help="Measure this machine's roofs first, if the server is idle.")
@watch_options
def attach(target: str | None, api_key: str | None, measure_peaks: bool, options: Watch) -> int:
    """Watch a running server, and see why it is slow.

    It knows llama-server, Ollama, vLLM, SGLang and others, and finds the one on this machine by itself. It only
    reads: it sends no completion, loads no model, and lets a sleeping server sleep. With no terminal, or with
    --format, -o or --no-dashboard, a report is printed when the duration is over or you press Ctrl-C.

    \b
    Examples:
      llmtop attach
      llmtop attach http://gpu-box:8080
      llmtop attach --duration 30 --format markdown
    """
    return attach_to(target, options, api_key, measure_peaks=measure_peaks)
