"""Words a change as the watched server spells it."""

from llmtop.engine.adapters.ollama import ADAPTER as OLLAMA
from llmtop.engine.analysis.report_format import Report


def for_program(report: Report, *, own: str, llama: str, ollama: str) -> str:
    """Choose the advice on devices for llmtop's own options, for llama-server's flags or for Ollama's settings."""
    if report.source.kind == "own":
        return own
    return ollama if report.engine == OLLAMA.engine else llama


def spelled(report: Report, *flags: str) -> str | None:
    """Give the first of some flags that this build knows. If its --help was not read, all are named."""
    if not report.spellings:
        return flags[0] + "".join(f" (or {older} in older builds)" for older in flags[1:])
    return next((flag for flag in flags if flag in report.spellings), None)


def flag_value(report: Report, *names: str) -> str | None:
    """Give the value of the first of these flags and variables that the server was started with."""
    return next((report.flags[name] for name in names if name in report.flags), None)
