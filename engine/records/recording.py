"""Writes and reads recordings: one JSON document with a step on each line, valid between any two writes."""

import codecs
import json
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from engine.errors import InputError
from engine.records.steps import Header, Recording, Step, compact

VERSION = 1
STEPS_BEGIN, END = b'"steps":[', b"]}\n"
MAX_LINE_BYTES = 64 << 20
MAX_REFORMATTED_BYTES = 4 << 30
MAX_STAGES = 1 << 16


class Document(msgspec.Struct):
    version: int
    header: Header
    steps: list[Step]


class Outline(msgspec.Struct):
    """Enough of any JSON object to tell what it is."""

    version: Any = None
    report_version: Any = None
    header: msgspec.Raw = msgspec.Raw()
    steps: list[msgspec.Raw] | None = None


def to_array(_kind: type, numbers: Any) -> np.ndarray:
    if not isinstance(numbers, list):
        raise ValueError("Expected a list of nanoseconds")
    try:
        array = np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # much quicker than np.array
    except struct.error:  # a stage of over two seconds, or a number that an editor gave a point
        array = np.array(numbers, np.int64)
    if array.ndim != 1 or array.min(initial=0) < 0:
        raise ValueError("Expected a list of nanoseconds")
    return array if array.dtype == np.int32 else compact(array)


encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode
decode_step = msgspec.json.Decoder(Step, dec_hook=to_array, strict=False).decode
BAD_JSON = (ValueError, OverflowError, RecursionError)


def begins_like_json(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4096)
        return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(("{", "["))
    return False


def is_recording(path: Path) -> bool:
    """Whether a path that could name a model was meant as a recording."""
    if path.suffix.lower() == ".json":
        return not path.is_dir()
    return path.suffix.lower() not in (".gguf", ".safetensors") and path.is_file() and begins_like_json(path)


def recent_recordings(most: int = 10) -> list[Path]:
    """Of the current folder, newest first."""
    found = []
    for path in Path().glob("*.json"):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    if re.match(rb'{"version":\d+,"header":', file.read(32)):
                        found.append((path.stat().st_mtime, path))
    return [path for _, path in sorted(found, reverse=True)[:most]]


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"Cannot record to {path}: there is no folder {path.parent}. Create it first.")
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or begins_like_json(path))):
        raise InputError(f"{path} exists and is no recording. Record to another name.")


def set_aside(path: Path) -> Path | None:
    """Move an earlier recording to the first free name such as run.1.json."""
    check_destination(path)
    if not path.exists() or path.stat().st_size == 0:
        return None
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


class Recorder:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.end, self.separator = path, 0, b""
        try:
            self.earlier = set_aside(path)
            self.file = path.open("wb", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror}. Record to another folder.") from None
        self.append(b'{"version":%d,"header":%s,%s\n' % (VERSION, encode(header), STEPS_BEGIN))

    def add(self, step: Step) -> None:
        self.append(self.separator + encode(step) + b"\n")
        self.separator = b","

    def append(self, line: bytes) -> None:
        """Write over the closing brackets, and put them back if that fails."""
        try:
            self.file.seek(self.end)
            rest = line + END
            while rest:  # at a size limit the first write is short, and only the next one says why
                rest = rest[self.file.write(rest) :]
        except OSError as error:
            with suppress(OSError), self.file:
                self.file.truncate(self.end + len(END))
                self.file.seek(self.end)
                self.file.write(END)
            if not self.end:
                self.path.unlink(missing_ok=True)
            kept = "The steps so far are kept; free" if self.end else "Free"
            raise InputError(f"Recording to {self.path} stopped: {error.strerror}. {kept} some space.") from None
        self.end += len(line)

    def close(self) -> None:
        self.file.close()


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []

    def not_a_recording(self, cause: str) -> InputError:
        return InputError(f"{self.path} is no llmtop recording: {cause}. Make one with --record FILE.")

    def damaged(self, where: str, cause: object) -> InputError:
        return InputError(f"{self.path} is damaged in {where}: {cause}. Mend that, or record again.")

    def outline(self, text: bytes | str) -> tuple[Header, list[msgspec.Raw]]:
        try:
            outline = msgspec.json.decode(text, type=Outline)
        except msgspec.ValidationError:
            raise self.not_a_recording("it is other JSON") from None
        except BAD_JSON as error:
            raise self.not_a_recording(str(error).replace("Input data was truncated", "it is cut short")) from None
        if outline.report_version is not None:
            raise self.not_a_recording("it is a report, which holds no steps")
        if not isinstance(outline.version, int | float) or outline.steps is None or outline.version < 1:
            raise self.not_a_recording("it is other JSON")
        if outline.version > VERSION:
            raise InputError(f"{self.path} has format version {outline.version}, newer than {VERSION}. Update llmtop.")
        try:
            return msgspec.json.decode(outline.header, type=Header, strict=False), outline.steps
        except BAD_JSON as error:
            raise self.damaged("its header", error) from None

    def lines(self, file: BinaryIO) -> Iterator[bytes]:
        """Each step's text. The last line may be torn, so it is only given if it is whole."""
        lines = filter(None, (line.strip(b", \t\r\n") for line in iter(lambda: file.readline(MAX_LINE_BYTES), b"")))
        last = next(lines, b"")
        for line in lines:
            yield last
            last = line
        if last != END.strip():
            self.warnings.append(f"{self.path} is cut short. It is read up to its last whole step.")
            with suppress(*BAD_JSON):
                decode_step(last)
                yield last

    def steps(self, header: Header, texts: Iterable[Any]) -> Iterator[Step]:
        stages = len(header.stages)
        for number, text in enumerate(texts, 1):
            try:
                step = decode_step(text)
            except BAD_JSON as error:
                raise self.damaged(f"step {number:,}", error) from None
            stages += len(step.changes.stages) if step.changes else 0
            if stages > MAX_STAGES or (step.stage_ns is not None and len(step.stage_ns) != stages):
                raise self.damaged(
                    f"step {number:,}", f"it needs a time for each of {stages:,} stages, {MAX_STAGES:,} at most"
                )
            if not all(0 <= stage < stages for stage in step.stage_bytes or ()):
                raise self.damaged(f"step {number:,}", "it gives bytes for a stage that does not exist")
            step.phase = sys.intern(step.phase)
            for candidate in step.top:
                candidate.text = sys.intern(candidate.text)
            yield step

    def read(self) -> Recording:
        with self.path.open("rb") as file:
            first = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8).rstrip()
            texts: Iterable[Any]
            if first.startswith(b'{"version":') and first.endswith(STEPS_BEGIN):
                header, texts = self.outline(first + END)[0], self.lines(file)
            elif not begins_like_json(self.path):
                raise self.not_a_recording("it is not JSON" if first else "it is empty")
            elif self.path.stat().st_size > MAX_REFORMATTED_BYTES:
                raise self.not_a_recording("it is larger than 4 GB and has no step on each line")
            else:
                whole = self.path.read_bytes()
                header, texts = self.outline(whole.decode(json.detect_encoding(whole), "replace"))
            return Recording(header, list(self.steps(header, texts)), self.warnings)


def read_recording(path: Path) -> Recording:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Give the path of a recording.")
        return Reader(path).read()
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
