"""The closing line of a command, which names the one that is likely to come next."""

from llmtop.engine.common.quoting import command_line
from llmtop.engine.common.settings import Settings
from llmtop.output.destination import Output
from llmtop.tui.text import printable


def suggest(output: Output, purpose: str, *words: object) -> None:
    """Print a line such as `Next, compare them: llmtop diff a.json b.json`. `words` are those after `llmtop`.

    Only text on standard output gets the line. Do not call this after a gate, whose verdict must come last.
    """
    if output.path is not None or output.format != "text":
        return
    command = command_line(["llmtop", *words])
    if printable(command) == command:  # With a control character replaced, the command would name another file.
        print(f"\nNext, {purpose}: {command}")


def engine_flags(settings: Settings) -> list[str]:
    """Give the flags with which the next command uses the same engine."""
    flags = [] if settings.engine == "numpy" else ["--engine", settings.engine]
    if settings.library:
        flags += ["--library", settings.library]
    return flags
