"""What the Python API returns: the figures of a command's JSON, which can also print and save themselves."""

from pathlib import Path

from msgspec.structs import asdict

from llmtop.commands.reporting import write_report
from llmtop.engine.analysis import report_format
from llmtop.engine.bench import verify_format
from llmtop.engine.bench.tune import tuning_format
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.recording import Recording
from llmtop.exports import tune, verify
from llmtop.exports.plain import as_text
from llmtop.options.groups import COMMON_FORMATS
from llmtop.output.destination import ENDINGS, Output, choose_output
from llmtop.requests import FilePath

FORMATS = ("text", *ENDINGS)


def output_to(path: FilePath, form: str | None, formats: tuple[str, ...], *, full: bool = False) -> Output:
    """Check the arguments of a result's `save`, which can write these `formats`."""
    if form is not None and form not in formats:
        raise InputError(f"There is no format '{form}'. Choose from {', '.join(formats)}.")
    return choose_output(formats, form, Path(path), full)


class Report(report_format.Report, kw_only=True, dict=True):
    """The figures of a profile, under the keys of its JSON. `print` gives the summary, and `save` writes a file.

    The recording lies in the instance's `__dict__`. It is no field, so it is neither encoded nor compared.
    """

    @classmethod
    def of(cls, report: report_format.Report, recording: Recording) -> "Report":
        """Wrap a finished report, with the recording that it was built from."""
        wrapped = cls(**asdict(report))
        vars(wrapped)["recording"] = recording
        return wrapped

    def __str__(self) -> str:
        from llmtop.exports.profile import document

        return as_text(document(self, full=False), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None, full: bool = False, steps: str | None = None) -> None:
        """Write the report as `llmtop profile -o` does.

        The file's ending chooses the format, unless `format` names one: text, markdown, html, json, csv, flamegraph
        or trace. `full` adds every table to text, and unfolds them in Markdown. `steps`, such as "101-200", limits a
        trace, a flame graph or a CSV to those steps.
        """
        output = output_to(path, format, FORMATS, full=full).with_steps(steps)
        write_report(self, vars(self).get("recording"), output)


class Verification(verify_format.Verification, kw_only=True):
    """How far two engines or files agree, under the keys of the JSON of `llmtop verify`."""

    def __str__(self) -> str:
        return as_text(verify.document(self), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None) -> None:
        """Write text, markdown, json or csv. The file's ending chooses, unless `format` does."""
        output_to(path, format, COMMON_FORMATS).emit(self, lambda: verify.document(self), lambda: verify.csv_rows(self))


class Tuning(tuning_format.Tuning, kw_only=True):
    """The trials of a search and its best command, under the keys of the JSON of `llmtop tune`."""

    def __str__(self) -> str:
        return as_text(tune.document(self), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None) -> None:
        """Write text, markdown, json or csv. The file's ending chooses, unless `format` does."""
        output_to(path, format, COMMON_FORMATS).emit(self, lambda: tune.document(self), lambda: tune.csv_rows(self))
