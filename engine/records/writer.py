"""Writes a recording, so that it is valid JSON between any two writes."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
import numpy as np

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import open_privately
from llmtop.engine.records.header import Header
from llmtop.engine.records.layout import END, LIST_KEYS, holds_recording, version_for
from llmtop.engine.records.private import Redactor
from llmtop.engine.records.recording import Record

encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be recorded to, before any work is done."""
    if not path.parent.is_dir():
        raise InputError(f"Cannot record to {path}: there is no folder {path.parent}. Create it first.")
    is_empty = path.is_file() and path.stat().st_size == 0  # as mktemp leaves it
    if path.exists() and not is_empty and not holds_recording(path):
        raise InputError(f"{path} exists and is no recording. Record to another name.")


def set_aside(path: Path) -> Path | None:
    """Move an earlier recording to the first free name such as run.1.json."""
    check_destination(path)
    if not path.exists() or path.stat().st_size == 0:
        return None
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


class Recorder:
    """Appends records to a file. If the file already holds a recording, that one is renamed to `earlier`."""

    def __init__(self, path: Path, header: Header, *, redact: bool = False) -> None:
        self.path = path
        self.redactor = Redactor() if redact else None
        if self.redactor:
            header = self.redactor.header(header)
        self.end = 0  # the offset of the closing brackets
        self.separator = b""
        try:
            self.earlier = set_aside(path)
            self.file = open(path, "wb", buffering=0, opener=open_privately)  # noqa: SIM115 (closed by close)
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror}. Record to another folder.") from None
        version = version_for(header)
        self.append(b'{"version":%d,"header":%s,"%s":[\n' % (version, encode(header), LIST_KEYS[version].encode()))

    def add(self, record: Record) -> None:
        """Write one record on a line of its own."""
        if self.redactor:
            record = self.redactor.record(record)
        self.append(self.separator + encode(record) + b"\n")
        self.separator = b","

    def append(self, line: bytes) -> None:
        """Write over the closing brackets, and put them back if that fails."""
        try:
            self.file.seek(self.end)
            rest = line + END
            while rest:  # at a size limit the first write is short, and only the next one says why
                rest = rest[self.file.write(rest) :]
        except OSError as error:
            self.roll_back()
            kept = "The steps so far are kept; free" if self.end else "Free"
            raise InputError(f"Recording to {self.path} stopped: {error.strerror}. {kept} some space.") from None
        self.end += len(line)

    def roll_back(self) -> None:
        """Close the file as it was before a failed write. A file that holds no header yet is removed."""
        with suppress(OSError), self.file:
            self.file.truncate(self.end + len(END))
            self.file.seek(self.end)
            self.file.write(END)
        if not self.end:
            self.path.unlink(missing_ok=True)

    def close(self) -> None:
        self.file.close()
