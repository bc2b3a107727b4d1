"""Parses a GGUF header, trusting none of its counts.

`gguf.GGUFReader` needs 13 s and 700 MB for a vocabulary of 262,144 tokens and refuses a whole file for one unknown
tensor type, so this reads the format directly. All numbers are little-endian:

    "GGUF", version (u32), number of tensors (u64), number of keys (u64)
    each key:     name (string), type (u32), value
    each tensor:  name (string), dimensions (u32), their lengths (u64 each), type (u32), offset (u64)
    padding up to the alignment, and then the tensors' data

A string is its length (u64) and its bytes. An array is its elements' type (u32), their number (u64) and the elements.
"""

import bisect
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType
from numpy.typing import NDArray

from llmtop.engine.common.errors import InputError

MAX_KEYS = 65_536
MAX_TENSORS = 262_144
MAX_STRINGS = 4_194_304  # over all string arrays; the largest vocabularies hold under a million with their merges
MAX_STRING_BYTES = 64 << 20
MAX_DIMENSIONS = 4
MAX_NAME_SHOWN = 80  # characters of a tensor's name in an error
MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
LENGTH_BYTES = 8  # before each string

SCALARS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
read_length = struct.Struct("<Q").unpack_from


class WeightType(NamedTuple):
    """A quantization type, which stores each block of `block_weights` weights in `block_bytes` bytes."""

    name: str
    block_weights: int
    block_bytes: int


# By their ids in a file. The first two are in llama.cpp, and not yet in the gguf package.
WEIGHT_TYPES = {
    42: WeightType("Q2_0", block_weights=64, block_bytes=18),
    43: WeightType("F8_E4M3", block_weights=1, block_bytes=1),
    **{int(kind): WeightType(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
}


class TensorEntry(NamedTuple):
    """What the header says about one tensor."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the tensors' data


@dataclass(frozen=True)
class Strings:
    """An array of strings, left in the file until it is needed. Tokens need not be UTF-8, so they stay bytes."""

    buffer: mmap.mmap | bytes
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def read(self) -> list[bytes]:
        items = []
        buffer = self.buffer  # a local, since the loop runs for every token
        end = self.offset
        for _ in range(self.count):
            start = end + LENGTH_BYTES
            end = start + read_length(buffer, end)[0]
            items.append(buffer[start:end])
        return items


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor whose weights stay as the file stores them."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is a row
    type: str
    data: NDArray[np.uint8]  # [rows, bytes per row], in the mapped file

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


class CutShort(InputError):
    """The bytes end before all that the header describes."""

    needed = 0


class HeaderParser:
    """Reads one file's header from front to back. `offset` is the next byte to read.

    With `file_bytes`, the buffer is only the file's start, and each tensor gets zeros that take no memory.
    """

    def __init__(self, path: Path, buffer: mmap.mmap | bytes, file_bytes: int | None = None) -> None:
        self.path = path
        self.buffer = buffer
        self.has_weights = file_bytes is None
        self.file_bytes = file_bytes or len(buffer)
        self.offset = len(MAGIC)
        self.strings_left = MAX_STRINGS

    def parse(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Give the file's metadata and its tensors, each by name."""
        self.check_version(self.number("<I"))
        tensor_count = self.count("tensors", MAX_TENSORS)
        key_count = self.count("keys", MAX_KEYS)
        metadata = {}
        for _ in range(key_count):
            key = self.string()
            kind = self.number("<I")
            metadata[key] = self.value(kind)
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self.damaged("its alignment is no power of two")
        padding = -self.offset % alignment
        data_start = self.offset + padding
        offsets = sorted(entry.offset for entry in entries)
        tensors = {entry.name: self.tensor(entry, data_start, offsets) for entry in entries}
        if len(tensors) < tensor_count:
            raise self.damaged("two tensors have the same name")
        return metadata, tensors

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged: {cause}. Download it again.")

    def cut_short(self, needed: int) -> InputError:
        sizes = f"it has {self.file_bytes:,} bytes of at least {needed:,}"
        error = CutShort(f"{self.path} is cut short: {sizes}. Download it again.")
        error.needed = needed
        return error

    def check_version(self, version: int) -> None:
        if version and not version & 0xFFFF:  # A small number with its bytes swapped has an empty low half.
            raise InputError(f"{self.path} is a big-endian GGUF file. Get the little-endian one.")
        if version < 2:
            raise InputError(f"{self.path} is GGUF version {version}, which is obsolete. Get a newer conversion.")
        if version > 3:
            raise InputError(f"{self.path} is GGUF version {version}; llmtop reads 2 and 3. Update llmtop.")

    def advance(self, size: int) -> int:
        """Move past `size` bytes, and give the offset at which they begin."""
        start = self.offset
        self.offset += size
        if self.offset > len(self.buffer):
            raise self.cut_short(self.offset)
        return start

    def number(self, layout: str) -> Any:
        return struct.unpack_from(layout, self.buffer, self.advance(struct.calcsize(layout)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number("<Q")
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        start = self.advance(self.count("bytes in one string", MAX_STRING_BYTES))
        return self.buffer[start : self.offset].decode(errors="replace")

    def value(self, kind: int) -> Any:
        """Read the value of a key. An array of numbers stays in the mapped file."""
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.number(self.layout(kind))
        kind = self.number("<I")
        if kind == GGUFValueType.STRING:
            return self.strings()
        if kind == GGUFValueType.ARRAY:
            raise self.damaged("it holds an array of arrays, which llama.cpp refuses too")
        dtype = np.dtype(self.layout(kind))
        count = self.number("<Q")
        return np.frombuffer(self.buffer, dtype, count, self.advance(count * dtype.itemsize))

    def layout(self, kind: Any) -> str:
        if kind not in SCALARS:
            raise self.damaged(f"a key has the unknown value type {kind}")
        return SCALARS[kind]

    def strings(self) -> Strings:
        """Skip an array of strings, and give a handle that can read it later."""
        count = self.count("strings in an array", self.strings_left)
        self.strings_left -= count
        buffer = self.buffer  # a local, since the loop runs for every token
        end = self.offset
        try:
            for _ in range(count):
                end += LENGTH_BYTES + read_length(buffer, end)[0]
        except (struct.error, OverflowError):
            raise self.cut_short(end + LENGTH_BYTES) from None
        return Strings(buffer, self.advance(end - self.offset), count)

    def tensor_entry(self) -> TensorEntry:
        name = self.string()
        dimensions = self.number("<I")
        if dimensions > MAX_DIMENSIONS:
            raise self.damaged(f"tensor {name[:MAX_NAME_SHOWN]} claims {dimensions:,} dimensions")
        lengths = [self.number("<Q") for _ in range(dimensions)]
        shape = tuple(reversed(lengths)) or (1,)  # ggml lists the length of a row first, and numpy last.
        type_id = self.number("<I")
        return TensorEntry(name, shape, type_id, offset=self.number("<Q"))

    def tensor(self, entry: TensorEntry, data_start: int, offsets: list[int]) -> Tensor:
        """Map one tensor. `offsets` are those of all tensors, in rising order."""
        if 0 in entry.shape:
            raise self.impossible_shape(entry)
        weight_type = WEIGHT_TYPES.get(entry.type_id) or self.unknown_type(entry, data_start, offsets)
        blocks_per_row, remainder = divmod(entry.shape[-1], weight_type.block_weights)
        if remainder:
            raise self.impossible_shape(entry)

        rows = math.prod(entry.shape[:-1])
        size = rows * blocks_per_row * weight_type.block_bytes
        start = data_start + entry.offset
        if start + size > self.file_bytes:
            raise self.cut_short(start + size)
        if self.has_weights:
            data = np.frombuffer(self.buffer, np.uint8, size, start).reshape(rows, -1)
        else:
            data = np.broadcast_to(np.uint8(0), (rows, size // rows))
        return Tensor(entry.name, entry.shape, weight_type.name, data)

    def impossible_shape(self, entry: TensorEntry) -> InputError:
        return self.damaged(f"tensor {entry.name[:MAX_NAME_SHOWN]} has the impossible shape {entry.shape}")

    def unknown_type(self, entry: TensorEntry, data_start: int, offsets: list[int]) -> WeightType:
        """Describe a type that a newer llama.cpp may run, with one row as its block.

        Tensors lie end to end, so the room up to the next one is this one's size and some padding. Dividing by the rows
        drops the padding, unless there are fewer rows than the file's alignment has bytes.
        """
        if entry.type_id < max(WEIGHT_TYPES):
            raise InputError(
                f"{self.path}: tensor {entry.name[:MAX_NAME_SHOWN]} has weight type {entry.type_id}, "
                "which llama.cpp has removed. Get the model in a current quantization."
            )
        following = bisect.bisect_right(offsets, entry.offset)
        end = offsets[following] if following < len(offsets) else self.file_bytes - data_start
        rows = math.prod(entry.shape[:-1])
        row_bytes = max(1, (end - entry.offset) // rows)  # With no room at all, the file is reported as cut short.
        return WeightType(f"TYPE_{entry.type_id}", block_weights=entry.shape[-1], block_bytes=row_bytes)
