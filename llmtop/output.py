"""Where a command's result goes, and in which format."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
import msgspec

from engine.errors import InputError
from engine.files import replacing
from llmtop.exports import PROFILE_EXPORTS
from llmtop.exports.document import Document

ENDINGS = PROFILE_EXPORTS | {"json": (".json",), "csv": (".csv",), "markdown": (".md", ".markdown")}
FORMAT_WORDS = ("text", "jsonl", "md", "sql", *ENDINGS)


class Output:
    """Made before the work begins, so that a bad destination is refused at once."""

    def __init__(self, given: dict[str, Any], *inputs: str | Path | None) -> None:
        self.path: Path | None = given.pop("output")
        if self.path == Path("-"):
            self.path = None
        name = self.path.name.lower() if self.path else ""
        self.format = given.pop("form") or next((f for f, ends in ENDINGS.items() if name.endswith(ends)), "text")
        if self.path:
            self.path = self.path.expanduser()
            self.check(self.path, [Path(path).expanduser().resolve() for path in inputs if path])

    def check(self, path: Path, inputs: list[Path]) -> None:
        kinds = (option.type for option in click.get_current_context().command.params if option.name == "form")
        formats = next(kind.choices for kind in kinds if isinstance(kind, click.Choice))
        if str(path) in FORMAT_WORDS:
            raise InputError(f"-o takes a file name. For a format, use --format {'|'.join(formats)}.")
        if self.format not in formats:
            raise InputError(f"This command cannot write {path.suffix} files. Use --format {'|'.join(formats)}.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder, or its folder is missing. Give another name.")
        if path.resolve() in inputs:
            raise InputError(f"-o would overwrite {path}, which this command uses. Give another name.")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(16).startswith((b"GGUF", b'{"version":')):
                    raise InputError(f"-o would overwrite {path}, a model or a recording. Give another name.")

    def write(self, pieces: Iterable[str]) -> None:
        if self.path is None:
            sys.stdout.writelines(pieces)
            return
        try:
            with replacing(self.path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
                file.writelines(pieces)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Give another place.") from None

    def emit(
        self, result: object, document: Callable[[], Document], rows: Callable[[], list[dict[str, Any]]] = list
    ) -> None:
        """`result` is the JSON, `document` the text and the Markdown, and `rows` the CSV."""
        from llmtop.exports import plain

        if self.format == "json":
            self.write([plain.as_json(msgspec.to_builtins(result))])
        elif self.format == "csv":
            self.write([plain.as_csv(rows())])
        elif self.format == "markdown":
            self.write(plain.as_markdown(document()))
        else:
            self.write([plain.as_text(document(), to_terminal=self.path is None and sys.stdout.isatty())])
