"""What `llmtop.verify` and `llmtop.tune` return: results that print and save themselves, as a report does."""

from llmtop.api.arguments import output_to
from llmtop.engine.bench import verify_format
from llmtop.engine.bench.tune import tuning_format as results
from llmtop.exports import tune, verify
from llmtop.exports.plain import as_text
from llmtop.options.groups import COMMON_FORMATS
from llmtop.requests import FilePath


class Verification(verify_format.Verification, kw_only=True):
    """How far two engines or files agree, under the keys of the JSON of `llmtop verify`."""

    def __str__(self) -> str:
        return as_text(verify.document(self), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None) -> None:
        """Write text, markdown, json or csv. The file's ending chooses, unless `format` does."""
        output_to(path, format, COMMON_FORMATS).emit(self, lambda: verify.document(self), lambda: verify.csv_rows(self))


class Tuning(results.Tuning, kw_only=True):
    """The trials of a search and its best command, under the keys of the JSON of `llmtop tune`."""

    def __str__(self) -> str:
        return as_text(tune.document(self), to_terminal=False).rstrip("\n")

    def save(self, path: FilePath, *, format: str | None = None) -> None:
        """Write text, markdown, json or csv. The file's ending chooses, unless `format` does."""
        output_to(path, format, COMMON_FORMATS).emit(self, lambda: tune.document(self), lambda: tune.csv_rows(self))
