"""Results as text, Markdown, CSV, JSON and pictures."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmtop.engine.analysis.report_format import Report
    from llmtop.engine.records.recording import Recording

# The formats that `profile` has besides those of every command, with the file endings that choose them.
# Each is the function `export` in the module of that name, which is imported when it is used.
PROFILE_EXPORTS = {
    "flamegraph": (".svg",),
    "trace": (".trace.json", ".trace"),
}


def exporter(name: str) -> "Callable[[Report, Recording], Iterable[str]]":
    """Import the function that writes one of `PROFILE_EXPORTS`."""
    export: Callable[[Report, Recording], Iterable[str]] = pkgutil.resolve_name(f"{__name__}.{name}:export")
    return export
