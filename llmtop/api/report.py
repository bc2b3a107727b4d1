"""The report that the Python API returns: the analysis's figures, which can also print and save themselves."""

from msgspec.structs import asdict

from llmtop.api.arguments import output_to
from llmtop.engine.analysis import report_format as results
from llmtop.engine.records.recording import Recording
from llmtop.operations.reporting import write_report
from llmtop.output.destination import ENDINGS
from llmtop.requests import FilePath

FORMATS = ("text", *ENDINGS)


class Report(results.Report, kw_only=True, dict=True):
    """The figures of a profile, under the keys of its JSON. `print` gives the summary, and `save` writes a file.

    The recording lies in the instance's `__dict__`. It is no field, so it is neither encoded nor compared.
    """

    @classmethod
    def of(cls, report: results.Report, recording: Recording) -> "Report":
        """Wrap a finished report, with the recording that it was built from."""
        wrapped = cls(**asdict(report))
        vars(wrapped)["recording"] = recording
        return wrapped

    def __str__(self) -> str:
        from llmtop.exports.plain import as_text
        from llmtop.exports.profile import document

        return as_text(document(self, full=False), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None, full: bool = False, steps: str | None = None) -> None:
        """Write the report as `llmtop profile -o` does.

        The file's ending chooses the format, unless `format` names one: text, markdown, json, csv, flamegraph or
        trace. `full` adds every table to text, and unfolds them in Markdown. `steps`, such as "101-200", limits a
        trace, a flame graph or a CSV to those steps.
        """
        output = output_to(path, format, FORMATS, full=full).with_steps(steps)
        write_report(self, vars(self).get("recording"), output)
