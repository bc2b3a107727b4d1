"""Where a command's result goes, and in which format."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from llmtop.engine.common.errors import InputError
from llmtop.exports import PROFILE_EXPORTS
from llmtop.exports.document import Document
from llmtop.output.step_range import StepRange, parse_step_range

ENDINGS = PROFILE_EXPORTS | {
    "json": (".json",),
    "csv": (".csv",),
    "markdown": (".md", ".markdown"),
    "html": (".html", ".htm"),
}
FORMAT_WORDS = ("text", "jsonl", "md", "sql", *ENDINGS)


class Output(msgspec.Struct, frozen=True, kw_only=True):
    """The destination and the format of a result. By default it is text on standard output."""

    path: Path | None = None
    format: str = "text"
    is_chosen: bool = False  # whether --format, -o or --full was given
    full: bool = False  # whether a report shows all of its parts, and not only its summary
    steps: StepRange | None = None  # that an export covers; None is for all

    @property
    def is_shown(self) -> bool:
        """Whether the result goes to standard output in a form for people to read."""
        return self.path is None and self.format in ("text", "markdown")

    def with_steps(self, steps: str | None) -> "Output":
        """Return this output for a range of steps, such as "101-200". None stands for all of them."""
        return self if steps is None else msgspec.structs.replace(self, steps=parse_step_range(steps, self.format))

    def refuse_to_overwrite(self, *used: str | Path | None) -> None:
        """Refuse a destination that is one of the files that the command reads or records to."""
        if self.path is None:
            return
        if any(Path(path).expanduser().resolve() == self.path.resolve() for path in used if path):
            raise InputError(f"-o would overwrite {self.path}, which this command uses. Give another name.")

    def write(self, pieces: Iterable[str]) -> None:
        """Write the text. A file is replaced only once it is whole. A new one is private, as it may hold a prompt."""
        if self.path is None:
            sys.stdout.writelines(pieces)
            return
        from llmtop.engine.common.files import replacing

        try:
            with (
                replacing(self.path, private=True) as scratch,
                scratch.open("w", encoding="utf-8", newline="") as file,
            ):
                file.writelines(pieces)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Give another place.") from None

    def emit(
        self, result: object, document: Callable[[], Document], rows: Callable[[], list[dict[str, Any]]] = list
    ) -> None:
        """Write `result` as JSON, `document` as text, Markdown or HTML, or `rows` as CSV, whichever was chosen."""
        from llmtop.exports import plain

        if self.format == "json":
            self.write([plain.as_json(msgspec.to_builtins(result))])
        elif self.format == "csv":
            self.write([plain.as_csv(rows())])
        elif self.format == "html":
            from llmtop.exports.web import as_html

            self.write(as_html(document()))
        elif self.format == "markdown":
            self.write(plain.as_markdown(document()))
        else:
            self.write([plain.as_text(document(), to_terminal=self.path is None and sys.stdout.isatty())])


def choose_output(
    formats: tuple[str, ...], form: str | None = None, path: Path | None = None, full: bool = False
) -> Output:
    """Return what --format and -o ask for. A bad destination is refused now, before the work begins."""
    if path is None or path == Path("-"):
        return Output(format=form or "text", is_chosen=form is not None or path is not None or full, full=full)
    path = path.expanduser()
    form = form or format_of(path)
    if str(path) in FORMAT_WORDS:
        raise InputError(f"-o takes a file name. For a format, use --format {'|'.join(formats)}.")
    if form not in formats:
        raise InputError(f"This command cannot write {path.suffix} files. Use --format {'|'.join(formats)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder, or its folder is missing. Give another name.")
    if is_precious(path):
        raise InputError(f"-o would overwrite {path}, a model, a recording or a history. Give another name.")
    return Output(path=path, format=form, is_chosen=True, full=full)


def format_of(path: Path) -> str:
    """Return the format that a file's ending stands for."""
    for name, endings in ENDINGS.items():
        if path.name.lower().endswith(endings):
            return name
    return "text"


def is_precious(path: Path) -> bool:
    """Say whether a model, a recording or a database lies at this path."""
    from llmtop.engine.records.layout import holds_recording

    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16).startswith((b"GGUF", b"SQLite format")) or holds_recording(path)
