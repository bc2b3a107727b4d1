"""Reads a recording of any version, and passes over the kinds and keys that it does not know."""

import codecs
import json
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from llmtop.engine.adapters.public_flags import without_private_values
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.batches import with_steps
from llmtop.engine.records.bookkeeper import book_afterwards
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.layout import END, LIST_KEYS, MAX_REFORMATTED_BYTES, NEWEST_VERSION, begins_like_json
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step, compact, not_finite_places

MAX_LINE_BYTES = 64 << 20
BUFFER_BYTES = 256 << 10  # The default buffer holds only two steps.
MAX_STAGES = 1 << 16
BAD_JSON = (ValueError, OverflowError, RecursionError)
FIRST_LINE_ENDS = tuple(f'"{key}":['.encode() for key in LIST_KEYS.values())


class Outline(msgspec.Struct):
    """Enough of any JSON object to tell whether it is a recording."""

    version: Any = None
    report_version: Any = None
    header: msgspec.Raw = msgspec.Raw()
    steps: list[msgspec.Raw] | None = None
    records: list[msgspec.Raw] | None = None


class RecordOutline(msgspec.Struct):
    """Enough of a record to tell its kind. The first recordings' steps have no `kind`."""

    kind: str | None = None
    phase: Any = None
    wall_ns: Any = None

    @property
    def is_step(self) -> bool:
        if self.kind is None:
            return self.phase is not None or self.wall_ns is not None
        return self.kind == "step"


def to_array(_kind: type, numbers: Any) -> np.ndarray:
    """Decode a step's stage times."""
    if not isinstance(numbers, list):
        raise ValueError("Expected a list of nanoseconds")
    try:
        array = np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # much quicker than np.array
    except struct.error:  # a stage of over two seconds, or a number that an editor gave a point
        array = np.array(numbers, np.int64)
    if array.ndim != 1 or array.min(initial=0) < 0:
        raise ValueError("Expected a list of nanoseconds")
    return array if array.dtype == np.int32 else compact(array)


decode_step = msgspec.json.Decoder(Step, dec_hook=to_array, strict=False).decode
OTHER_KINDS: dict[str | None, type[Record]] = {"model": ModelLoaded, "request": Request, "reading": Reading}


def decode_record(text: bytes) -> Record | None:
    """Decode one record. One of a kind that this release does not know gives None."""
    try:
        return decode_step(text)  # nearly every record is a step
    except msgspec.ValidationError:
        outline = msgspec.json.decode(text, type=RecordOutline)
        if outline.is_step:
            raise
    if outline.kind not in OTHER_KINDS:
        return None
    record = msgspec.json.decode(text, type=OTHER_KINDS[outline.kind], strict=False)
    if isinstance(record, ModelLoaded):
        return msgspec.structs.replace(record, flags=without_private_values(record.flags))
    return record


def check_step(step: Step, stages: int) -> None:
    """Raise a ValueError if a step does not fit a table of that many stages, or its own spans."""
    if stages > MAX_STAGES or (step.stage_ns is not None and len(step.stage_ns) != stages):
        raise ValueError(f"it needs a time for each of {stages:,} stages, {MAX_STAGES:,} at most")
    if step.stage_bytes and not all(0 <= stage < stages for stage in step.stage_bytes):
        raise ValueError("it gives bytes for a stage that does not exist")
    if step.spans and sum(span.kept for span in step.spans) != step.tokens:
        raise ValueError("its spans do not add up to its tokens")


def share_strings(step: Step) -> None:
    """Keep one copy of the strings that a long recording repeats."""
    step.phase = sys.intern(step.phase)
    for candidate in step.top:
        candidate.text = sys.intern(candidate.text)


class Reader:
    """Reads one file: line by line if llmtop wrote it, or whole if another program saved it again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []

    def not_a_recording(self, cause: str) -> InputError:
        return InputError(f"{self.path} is no llmtop recording: {cause}. Make one with --record FILE.")

    def damaged(self, where: str, cause: object) -> InputError:
        return InputError(f"{self.path} is damaged in {where}: {cause}. Mend that, or record again.")

    def outline(self, text: bytes | str) -> tuple[Header, list[msgspec.Raw]]:
        """Give a document's header, and the text of each of its records."""
        try:
            outline = msgspec.json.decode(text, type=Outline)
        except msgspec.ValidationError:
            raise self.not_a_recording("it is other JSON") from None
        except BAD_JSON as error:
            raise self.not_a_recording(str(error).replace("Input data was truncated", "it is cut short")) from None
        if outline.report_version is not None:
            raise self.not_a_recording("it is a report, which holds no steps")
        texts = outline.steps if outline.records is None else outline.records
        if not isinstance(outline.version, int | float) or texts is None or outline.version < 1:
            raise self.not_a_recording("it is other JSON")
        if outline.version > NEWEST_VERSION:
            raise InputError(
                f"{self.path} has format version {outline.version}, newer than {NEWEST_VERSION}. Update llmtop."
            )
        try:
            return msgspec.json.decode(outline.header, type=Header, strict=False), texts
        except BAD_JSON as error:
            raise self.damaged("its header", error) from None

    def lines(self, file: BinaryIO) -> Iterator[bytes]:
        """Give each record's text. The last line may be torn, so it is only given if it is whole."""
        raw_lines = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
        lines = filter(None, (line.strip(b", \t\r\n") for line in raw_lines))
        last = next(lines, b"")
        for line in lines:
            yield last
            last = line
        if last != END.strip():
            self.warnings.append(f"{self.path} is cut short. It is read up to its last whole step.")
            with suppress(*BAD_JSON):
                decode_record(last)
                yield last

    def collect(self, header: Header, texts: Iterable[bytes]) -> Recording:
        """Decode the records, and check each step against its model's stages."""
        recording = Recording(header, [], self.warnings)
        stage_counts = {0: len(header.stages)}  # by model
        noun = "step" if header.source.kind == "own" else "record"
        for number, (text, step) in enumerate(with_steps(texts), 1):
            try:
                record = step or decode_record(text)
                if isinstance(record, ModelLoaded):
                    if record.id in stage_counts:
                        raise ValueError(f"the model {record.id} is loaded twice")
                    stage_counts[record.id] = len(record.stages)
                elif isinstance(record, Step):
                    if record.model not in stage_counts:
                        raise ValueError(f"its model {record.model} was never loaded")
                    if record.changes:
                        stage_counts[record.model] += len(record.changes.stages)
                    check_step(record, stage_counts[record.model])
                    share_strings(record)
            except BAD_JSON as error:
                raise self.damaged(f"{noun} {number:,}", error) from None
            if record is not None:
                recording.add(record)
        if recording.steps and not any(request.booked for request in recording.requests):
            book_afterwards(recording)
        if places := not_finite_places(recording.steps):
            self.warnings.append(f"{self.path}: {places[0].message}")
        return recording

    def read(self) -> Recording:
        """Read the file. Its first line tells whether it is laid out as llmtop writes it."""
        with self.path.open("rb", buffering=BUFFER_BYTES) as file:
            first = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8).rstrip()
            if first.startswith(b'{"version":') and first.endswith(FIRST_LINE_ENDS):
                header, _ = self.outline(first + END)
                return self.collect(header, self.lines(file))
        if not begins_like_json(self.path):
            raise self.not_a_recording("it is not JSON" if first else "it is empty")
        if self.path.stat().st_size > MAX_REFORMATTED_BYTES:
            raise self.not_a_recording("it is larger than 4 GB and has no step on each line")
        whole = self.path.read_bytes()
        header, texts = self.outline(whole.decode(json.detect_encoding(whole), "replace"))
        return self.collect(header, map(bytes, texts))


def read_recording(path: Path) -> Recording:
    """Open a recording. One that was cut short opens up to its last whole record, with a warning."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Give the path of a recording.")
        return Reader(path).read()
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
