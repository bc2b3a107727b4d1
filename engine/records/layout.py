"""How a recording is laid out: one JSON document, with its header on the first line and then a record on each.

Version 1 holds the steps of llmtop's own loop. Version 2 holds records of every kind, told apart by `kind`:

    {"version":2,"header":{...},"records":[
    {"kind":"model",...}
    ,{"kind":"step",...}
    ]}
"""

import codecs
import json
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from llmtop.engine.records.header import Header
from llmtop.engine.records.recording import Record
from llmtop.engine.records.steps import Step

LIST_KEYS = {1: "steps", 2: "records"}  # by format version
NEWEST_VERSION = max(LIST_KEYS)
END = b"]}\n"
FIRST_BYTES = re.compile(rb'{"version":\d+,"header":{"model":{')
MAX_REFORMATTED_BYTES = 4 << 30  # of a recording that another program saved again, which must be read whole
MAX_LISTED_REFORMATTED_BYTES = 64 << 20  # the same while a folder is searched, which must be quick
BYTES_TO_TELL_JSON = 4096  # leaves room for white space before the first bracket
BYTES_TO_TELL_A_RECORDING = 64  # holds `FIRST_BYTES` and a byte order mark


class Document(Struct):
    """Version 1."""

    version: int
    header: Header
    steps: list[Step]


class Stream(Struct):
    """Version 2."""

    version: int
    header: Header
    records: list[Record]


class HeaderOutline(Struct):
    """The keys that every header has."""

    model: Raw
    engine: Raw
    stages: Raw


class DocumentOutline(Struct):
    """The keys that tell a recording from other JSON."""

    version: float
    header: HeaderOutline


def version_for(header: Header) -> int:
    """llmtop's own loop keeps to version 1, so that `jq '.steps[]'` gives its steps and nothing else."""
    return 1 if header.source.kind == "own" else 2


def begins_like_json(path: Path) -> bool:
    """Whether a file starts with a bracket, in any encoding that JSON may have."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(BYTES_TO_TELL_JSON)
        return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(("{", "["))
    return False


def holds_recording(path: Path, max_reformatted_bytes: int = MAX_REFORMATTED_BYTES) -> bool:
    """Whether a file's content is a recording, as llmtop wrote it or as jq or an editor saved it again."""
    with suppress(OSError, ValueError, RecursionError):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            if FIRST_BYTES.match(file.read(BYTES_TO_TELL_A_RECORDING).removeprefix(codecs.BOM_UTF8)):
                return True  # even if it is cut short
        if begins_like_json(path) and path.stat().st_size <= max_reformatted_bytes:
            whole = path.read_bytes()
            msgspec.json.decode(whole.decode(json.detect_encoding(whole), "replace"), type=DocumentOutline)
            return True
    return False


def is_recording(path: Path) -> bool:
    """Whether a path that could name a model was meant as a recording."""
    if path.suffix.lower() == ".json":
        return not path.is_dir()
    return path.suffix.lower() not in (".gguf", ".safetensors") and path.is_file() and begins_like_json(path)


def recent_recordings(most: int = 10) -> list[Path]:
    """List the recordings in the current folder, newest first."""
    found = []
    for path in Path().glob("*.json"):
        with suppress(OSError):
            if holds_recording(path, MAX_LISTED_REFORMATTED_BYTES):
                found.append((path.stat().st_mtime, path))
    return [path for _, path in sorted(found, reverse=True)[:most]]
