"""Reads a Hugging Face folder."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.model.header import Tensor

MAX_JSON_BYTES = 256 << 20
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
    """The format: the length of a JSON index as 8 bytes, the index, then the data. Its own library lacks BF16."""
    try:
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        index = json.loads(data[8 : min(start, MAX_JSON_BYTES) if start <= len(data) else 8].tobytes())
        index.pop("__metadata__", None)
        tensors = {}
        for name, entry in index.items():
            first, last = entry["data_offsets"]
            shape = tuple(entry["shape"]) or (1,)
            kind = entry["dtype"]
            if kind not in ELEMENT_BYTES:
                raise InputError(f"{path} holds {kind} weights, and llmtop converts floats. Get the unquantized model.")
            rows = np.asarray(data[start + first : start + last]).reshape(
                math.prod(shape[:-1]), shape[-1] * ELEMENT_BYTES[kind]
            )
            tensors[name] = Tensor(name, shape, kind, rows)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is missing, cut short or a Git LFS pointer. Download it again.") from None
    return tensors


class Checkpoint:
    def __init__(self, folder: Path, only: Path | None = None) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        index = folder / "model.safetensors.index.json"
        parts = (
            {Path(str(name)).name for name in read_json(index).get("weight_map", {}).values()}
            if index.exists()
            else set()
        )
        if parts and (only is None or only.name in parts):
            self.files = [folder / name for name in sorted(parts)]
        else:
            self.files = (
                [only] if only else sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
            )

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for path in self.files for name, tensor in read_safetensors(path).items()}

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}
