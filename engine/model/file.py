"""An opened model: metadata with checked types, and memory-mapped tensors."""

import codecs
import math
import mmap
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.common.errors import InputError
from llmtop.engine.model import dialects
from llmtop.engine.model.header import HeaderParser, Strings, Tensor
from llmtop.engine.model.kinds import check_is_language_model

T = TypeVar("T", int, float, str, bool)
MAX_LAYERS = 1024
MAX_NAME = 200
SNIFFED_BYTES = 64  # enough to recognize each of the LOOKALIKES
SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

# How files begin that people mistake for models, what they are, and what to do.
LOOKALIKES = [
    ((b"version https://git-lfs",), "a Git LFS pointer, not the model. Run `git lfs pull`, or download the file"),
    ((b"<",), "a web page, not the model. Give the file itself (on Hugging Face, a /resolve/ link)"),
    ((b"lmgg", b"fmgg", b"tjgg", b"algg"), "in the old GGML format. Get a GGUF conversion of the model"),
    ((b"",), "not a GGUF file. Give a .gguf model, or try `llmtop demo`"),
]


def check_is_gguf(path: Path, start: bytes) -> None:
    """Tell the user what a file is, unless its first bytes are a model's."""
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise InputError(f"{path} is empty. Download it again.")
    start = start.removeprefix(codecs.BOM_UTF8).lstrip()
    verdict = next(verdict for starts, verdict in LOOKALIKES if start.startswith(starts))  # The last fits any file.
    raise InputError(f"{path} is {verdict}.")


def map_gguf(path: Path) -> mmap.mmap:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Give the path of a .gguf model.")
        with path.open("rb") as file:
            check_is_gguf(path, file.read(SNIFFED_BYTES))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None


class Stamp(NamedTuple):
    """Tells one version of a file from another."""

    inode: int
    modified_ns: int


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_mtime_ns)


def shard_names(path: Path) -> list[Path]:
    """List all parts of a split model, given the path of any one of them."""
    if not (name := SHARD.fullmatch(path.name)):
        return [path]
    count = int(name["count"])
    paths = [path.with_name(f"{name['stem']}-{n:05}-of-{count:05}{name['suffix']}") for n in range(1, count + 1)]
    return paths or [path]


def shards_of(path: Path) -> list[Path]:
    """List them too, and refuse a model of which one is missing."""
    paths = shard_names(path)
    if paths != [path] and (missing := next((part for part in paths if not part.exists()), None)):
        raise InputError(f"The shard {missing} is missing. Download all {len(paths)} parts into one folder.")
    return paths


class ModelFile:
    """The metadata and tensors of a GGUF model, with its shards joined and in llama.cpp's spelling.

    Keys that begin with a dot are the architecture's own: `.block_count` reads `llama.block_count`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.keys_read: set[str] = set()
        self.paths = self.find_shards()
        self.stamps = {part: stamp(part) for part in self.paths}
        self.metadata, self.tensors = self.read_header(self.paths[0])
        self.join_shards()
        check_is_language_model(path, self.metadata, self.tensors)
        original = dialects.Contents(self.metadata, self.tensors)
        repaired = dialects.translated(original)
        self.metadata = repaired.metadata
        self.tensors = repaired.tensors
        self.repaired_keys = dialects.repaired_keys(original, repaired)
        self.upstream_refuses = dialects.upstream_refuses(original)
        self.architecture = self.get("general.architecture", str)
        name = self.get("general.name", str, "") or path.stem.encode(errors="replace").decode()
        self.name = name[:MAX_NAME]

    def find_shards(self) -> list[Path]:
        return shards_of(self.path)

    def read_header(self, shard: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return HeaderParser(shard, map_gguf(shard)).parse()

    def join_shards(self) -> None:
        """Add the tensors of the later shards to those of the first, which holds the metadata."""
        count = self.get("split.count", int, 1)
        if count <= 1:
            self.paths = self.paths[:1]
        elif count != len(self.paths):
            raise InputError(
                f"{self.path} is one of {count} shards. Keep their names, NAME-00001-of-{count:05}.gguf and so on."
            )
        for path in self.paths[1:]:
            _, tensors = self.read_header(path)
            self.tensors |= tensors
        if len(self.tensors) != self.get("split.tensors.count", int, len(self.tensors)):
            raise InputError(f"The shards of {self.path} do not belong together. Download them again.")

    def is_overwritten(self) -> bool:
        """Tell whether a shard was written to since it was opened, which changes the mapped weights.

        A file that was deleted or replaced stays mapped as it was, and does not count.
        """
        for part, then in self.stamps.items():
            now = stamp(part)
            if then and now and now.inode == then.inode and now.modified_ns != then.modified_ns:
                return True
        return False

    def full_key(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def has(self, key: str) -> bool:
        return self.full_key(key) in self.metadata

    def bad_key(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}: the key {self.full_key(key)} {problem}. Download or convert the model again.")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Read a key as the type `kind`. Without a default, the key must be there."""
        self.keys_read.add(self.full_key(key))
        value = self.metadata.get(self.full_key(key), default)
        if value is None:
            raise self.bad_key(key, "is missing")
        if not isinstance(value, (int, float) if kind is float else kind):
            raise self.bad_key(key, f"should be of type {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.bad_key(key, f"is {value}")
        return kind(value)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 31) -> int:
        """Read a whole number that must lie between `least` and `most`."""
        value = self.get(key, int, default)
        if not least <= value <= most:
            raise self.bad_key(key, f"is {value:,}, outside {least:,} to {most:,}")
        return value

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """Read a count for each layer. Files give it either once for all, or as an array."""
        value = self.metadata.get(self.full_key(key))
        if not isinstance(value, np.ndarray):
            return [self.size(key, default, least=0)] * self.layers
        if len(value) < self.layers or value.dtype.kind not in "iub" or value.min() < 0:
            raise self.bad_key(key, f"should hold a count for each of {self.layers} layers")
        return [int(count) for count in value[: self.layers]]

    def numbers(self, key: str, count: int) -> NDArray[Any] | None:
        """Read an array of at least `count` numbers, or give None if the key is missing."""
        value = self.metadata.get(self.full_key(key))
        if value is not None and (not isinstance(value, np.ndarray) or len(value) < count):
            raise self.bad_key(key, f"should hold {count:,} numbers")
        return value

    def strings(self, key: str) -> Strings:
        value = self.metadata.get(self.full_key(key))
        if not isinstance(value, Strings):
            raise self.bad_key(key, "should be a list of strings")
        return value

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"{self.path} lacks the tensor {name}. Download or convert the model again.")
        return self.tensors[name]

    @property
    def layers(self) -> int:
        """The number of layers that a token passes through, without trailing multi-token-prediction blocks."""
        blocks = self.size(".block_count", most=MAX_LAYERS)
        return blocks - self.size(".nextn_predict_layers", 0, least=0, most=blocks - 1)

    def running_tensors(self) -> dict[str, Tensor]:
        """Give the tensors that take part in decoding text."""
        idle_prefixes: tuple[str, ...] = dialects.EMBEDDED_PREFIXES
        if self.has(".block_count"):
            prediction_blocks = range(self.layers, self.size(".block_count"))
            idle_prefixes += tuple(f"blk.{block}." for block in prediction_blocks)
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(idle_prefixes)}

    @property
    def is_speech_model(self) -> bool:
        return self.architecture == "whisper"

    def encoder_tensors(self) -> set[str]:
        """Name the tensors that are read once for each window of sound, and not for each token."""
        return {name for name in self.tensors if re.match(r"enc\.|blk\.\d+\.cross_[kv]\.", name)}

    @property
    def vocabulary_size(self) -> int:
        return len(self.tensor("token_embd.weight").data)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    def bytes_by_type(self) -> dict[str, int]:
        """Give the real mix of weight types, largest first, whatever the file's name says."""
        mix: Counter[str] = Counter()
        for tensor in self.tensors.values():
            mix[tensor.type] += tensor.data.nbytes
        return dict(mix.most_common())
