"""Reads a Hugging Face folder."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.header import Tensor

MAX_JSON_BYTES = 256 << 20
LENGTH_BYTES = 8
ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MB")
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read {path}: {cause}. Download the model's whole folder.") from None


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Map the tensors of a safetensors file, whose own library lacks BF16.

    The file holds the length of a JSON index as 8 bytes, then the index, and then the data.
    """
    try:
        data = np.memmap(path, np.uint8, "r")
        start = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].tobytes(), "little")
        if start > len(data):
            raise ValueError("the index is longer than the file")
        index = json.loads(data[LENGTH_BYTES : min(start, MAX_JSON_BYTES)].tobytes())
        index.pop("__metadata__", None)
        tensors = {}
        for name, entry in index.items():
            first, last = entry["data_offsets"]
            shape = tuple(entry["shape"]) or (1,)
            kind = entry["dtype"]
            if kind not in ELEMENT_BYTES:
                raise InputError(f"{path} holds {kind} weights, and llmtop converts floats. Get the unquantized model.")
            row_bytes = shape[-1] * ELEMENT_BYTES[kind]
            rows = np.asarray(data[start + first : start + last]).reshape(math.prod(shape[:-1]), row_bytes)
            tensors[name] = Tensor(name, shape, kind, rows)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is missing, cut short or a Git LFS pointer. Download it again.") from None
    return tensors


class Checkpoint:
    """A model as `transformers` saves it: a config, a tokenizer and safetensors files in one folder."""

    def __init__(self, folder: Path, only: Path | None = None) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self.files = self.weight_files(only)

    def weight_files(self, only: Path | None) -> list[Path]:
        """List the safetensors files. If `only` is one shard of several, it stands for them all."""
        weight_map = self.optional_json("model.safetensors.index.json").get("weight_map", {})
        shards = {Path(str(name)).name for name in weight_map.values()}
        if shards and (only is None or only.name in shards):
            return [self.folder / name for name in sorted(shards)]
        if only:
            return [only]
        return sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for path in self.files for name, tensor in read_safetensors(path).items()}

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}
