"""llmtop MODEL and llmtop replay"""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.errors import InputError
from llmtop.commands.profile import print_profile
from llmtop.options import MEASUREMENT, F, choice, model_argument, options, output_options, settled, take_model
from llmtop.output import Output
from llmtop.terminal import warn
from llmtop.values import PATH, Number
from tui.text import printable

if TYPE_CHECKING:
    from tui.sources import Source


def dashboard_options(command: F) -> F:
    command = click.option("--theme", type=choice("dark", "light"), help="Default: dark.")(command)
    text = "A recording to show each stage's change against."
    return click.option("--baseline", type=PATH, metavar="FILE", help=text)(command)


def has_screen() -> bool:
    return sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"


def draw_on_standard_output() -> None:
    """Textual draws on standard error, so `2> log` would fill the log and leave the screen blank."""
    sys.__stderr__ = sys.__stdout__  # type: ignore[misc]


def print_instead(source: str, given: dict[str, Any], output: Output) -> int:
    for name in ("baseline", "theme", "speed"):
        if name in given:
            raise InputError(f"--{name} is for the dashboard, which needs a terminal. Leave it out.")
    return print_profile(source, given, output, {})


def show(name: str, given: dict[str, Any], *, replaying: bool) -> int:
    from llmtop.requests import make_run_spec
    from tui.sources import Live, Replay

    looks = {key: given.pop(key) for key in ("focus", "theme", "baseline") if key in given}
    source: Source
    if replaying:
        from llmtop.api import steps_of

        speed = given.pop("speed", 1.0)
        source = Replay(steps_of(name, given, lambda *_: None, warn), speed)
    else:  # the worker starts now, and loads the model while Textual is imported
        source = Live(
            make_run_spec(name, {"runs": 1 if given.keys() & {"tokens", "audio"} else None} | given, interactive=True)
        )
    try:
        from llmtop.api import read
        from tui.app import Dashboard

        if "baseline" in looks:
            looks["baseline"] = read(looks["baseline"], warn)
        app = Dashboard(source, **looks)
        gc.freeze()  # or each full collection walks every module and a whole recording, while a key waits
        draw_on_standard_output()
        app.run()
    finally:
        source.close()
    for line in source.summary():
        print(printable(line))
    if source.error:
        raise source.error
    return app.return_code or 0


@click.command()
@model_argument
@options(*MEASUREMENT, "focus")
@dashboard_options
@output_options("text", "json", "csv", "markdown")
def live(**given: Any) -> int:
    """The dashboard; the word `live` may be left out.

    With no -n it decodes run after run until you pause or quit. With no terminal, or with --format or -o, it prints
    the report of `llmtop profile`. With no MODEL it lists the models on this machine.

    \b
    Examples:
      llmtop demo
      llmtop model.gguf -p "Why is the sky blue?" --record run.json
      llmtop model.gguf --engine llama.cpp --depth 4000 --baseline run.json
    """
    from engine.records.layout import is_recording

    interactive = has_screen() and not given["form"] and not given["output"]
    if interactive and not given["model"] and not given["named_model"]:
        from tui.picker import Picker

        draw_on_standard_output()
        given["model"] = Picker(given["theme"] or "dark").run()
        if given["model"] is None:
            return 0
    model = take_model(given)
    output = Output(given, model, given["record"])
    given = settled(given)
    if not interactive:
        return print_instead(model, given, output)
    return show(model, given, replaying=is_recording(Path(model).expanduser()))


@click.command()
@click.argument("file", type=PATH)
@options("focus")
@click.option("--speed", type=Number(1 / 16, 256), metavar="TIMES", help="Default: 1, as it was recorded.")
@dashboard_options
def replay(file: str, **given: Any) -> int:
    """The dashboard on a recording.

    \b
    Example:
      llmtop replay run.json --speed 0.25
    """
    from engine.records.layout import is_recording
    from engine.records.reader import read_recording

    if not is_recording(path := Path(file).expanduser()):
        read_recording(path)  # says what it is instead
    if not has_screen():
        return print_instead(file, settled(given), Output({"output": None, "form": None}))
    return show(file, settled(given), replaying=True)
