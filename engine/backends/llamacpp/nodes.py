"""Reads the nodes of a ggml graph."""

import ctypes
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.backends.llamacpp.library import Library
from engine.errors import EngineError
from engine.kernels.arrays import Floats

COMPUTED = 16  # a flag; the nodes of a branch that was not taken hold stale values


class Layout(ctypes.Structure):
    """struct ggml_tensor"""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )


def check_layout(library: Library) -> None:
    blank = Layout()
    if library.ggml["ggml_get_name"](ctypes.addressof(blank)) != ctypes.addressof(blank) + Layout.name.offset:
        raise EngineError("This llama.cpp lays out its tensors in a new way. Update llmtop, or pass --trace-every 0.")


@dataclass
class Node:
    """Valid until llama.cpp builds another graph."""

    library: Library
    address: int

    def __post_init__(self) -> None:
        self.fields = Layout.from_address(self.address)
        self.name: str = self.fields.name.decode(errors="replace")
        self.lengths: list[int] = list(self.fields.ne)  # innermost first

    @cached_property
    def op(self) -> str:
        return str(self.library.ggml["ggml_op_desc"](self.address).decode())

    @cached_property
    def sources(self) -> list["Node"]:
        return [Node(self.library, address) for address in self.fields.src if address]

    @cached_property
    def base(self) -> "Node":
        """The tensor that this one is a view of, or itself."""
        return Node(self.library, self.fields.view_src) if self.fields.view_src else self

    @property
    def stored_name(self) -> str:
        """The scheduler calls its copy of a tensor on another device DEVICE#name#number."""
        return self.base.name.split("#")[1] if self.base.name.count("#") == 2 else self.base.name

    @property
    def elements(self) -> int:
        return self.lengths[0] * self.lengths[1] * self.lengths[2] * self.lengths[3]

    @property
    def element_bytes(self) -> float:
        block, size = GGML_QUANT_SIZES.get(self.fields.type, (1, 4))
        return size / block

    @property
    def device(self) -> str:
        buffer = self.base.fields.buffer
        if not buffer or self.library.ggml["ggml_backend_buffer_is_host"](buffer):
            return "cpu"
        return str(self.library.ggml["ggml_backend_buffer_name"](buffer).decode(errors="replace"))

    def values(self) -> Floats | None:
        """A copy, if it holds float32 and was computed."""
        if self.fields.type != GGMLQuantizationType.F32 or not self.elements or not self.fields.flags & COMPUTED:
            return None
        raw = np.empty(self.library.ggml["ggml_nbytes"](self.address), np.uint8)
        self.library.ggml["ggml_backend_tensor_get"](self.address, raw.ctypes.data, 0, len(raw))
        return np.ndarray(self.lengths[::-1], np.float32, raw.data, strides=list(self.fields.nb)[::-1]).ravel()
