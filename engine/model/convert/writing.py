"""Writes what a converter has planned."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from llmtop.engine.common.progress import ByteCount, Progress
from llmtop.engine.model.header import Tensor

WEIGHTS_AT_A_TIME = 1 << 22  # bounds the float32 copy that quantizing needs
QUANT_BLOCK_WEIGHTS = 32  # A row must be made of whole blocks.


@dataclass
class Conversion:
    """What a GGUF file is to hold. The tensors are still in the checkpoint's type."""

    architecture: str
    metadata: dict[str, Any]  # keys that begin with a dot are the architecture's own
    tensors: dict[str, Tensor]
    row_orders: dict[str, np.ndarray] = field(default_factory=dict)  # of the tensors whose rows are permuted


def float_tensor(name: str, values: np.ndarray) -> Tensor:
    return Tensor(name, values.shape, "F32", values.astype(np.float32).reshape(-1, values.shape[-1]).view(np.uint8))


def float_values(tensor: Tensor) -> np.ndarray:
    return np.asarray(gguf.dequantize(tensor.data, GGMLQuantizationType[tensor.type])).reshape(tensor.shape)


def stored_type(name: str, tensor: Tensor, quant: str | None) -> GGMLQuantizationType:
    """Choose a tensor's type in the file. Norms, biases and position embeddings are always float32."""
    if len(tensor.shape) == 1 or "position_embd" in name:
        return GGMLQuantizationType.F32
    if quant and tensor.shape[-1] % QUANT_BLOCK_WEIGHTS == 0:
        return GGMLQuantizationType[quant]
    return GGMLQuantizationType[tensor.type]


def stored_bytes(tensor: Tensor, kind: GGMLQuantizationType, order: np.ndarray | None) -> np.ndarray:
    """Convert a tensor to the type `kind`, and put its rows in the given order."""
    step = max(1, WEIGHTS_AT_A_TIME // tensor.shape[-1])
    source = GGMLQuantizationType[tensor.type]
    pieces = (tensor.data[first : first + step] for first in range(0, len(tensor.data), step))
    data = np.concatenate([gguf.quantize(gguf.dequantize(piece, source), kind) for piece in pieces])
    return data if order is None else data.reshape(len(order), -1)[order]


def write(conversion: Conversion, target: Path, name: str, quant: str | None, progress: Progress) -> None:
    """Write the header, and then convert and write one tensor at a time."""
    writer = GGUFWriter(target, conversion.architecture)
    try:
        writer.add_name(name.encode(errors="replace").decode())
        for key, value in conversion.metadata.items():
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            full_key = conversion.architecture + key if key.startswith(".") else key
            writer.add_key_value(full_key, value, kind)
        kinds = {name: stored_type(name, tensor, quant) for name, tensor in conversion.tensors.items()}
        for name, tensor in conversion.tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        total_bytes = ByteCount(sum(tensor.data.nbytes for tensor in conversion.tensors.values()))
        bytes_read = 0
        for name, tensor in conversion.tensors.items():
            progress("Converting", bytes_read, total_bytes)
            writer.write_tensor_data(stored_bytes(tensor, kinds[name], conversion.row_orders.get(name)))
            bytes_read += tensor.data.nbytes
    finally:
        writer.close()
