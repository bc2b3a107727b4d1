"""Results as text, Markdown, CSV, JSON and pictures."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.analysis.results import Report
    from engine.profiling.steps import Recording

# The formats that `profile` has besides those of every command. Each is imported when it is used.
PROFILE_EXPORTS = {
    "flamegraph": "llmtop.exports.flamegraph:export",
    "trace": "llmtop.exports.trace:export",
}


def exporter(name: str) -> "Callable[[Report, Recording], Iterable[str]]":
    export: Callable[[Report, Recording], Iterable[str]] = pkgutil.resolve_name(PROFILE_EXPORTS[name])
    return export
