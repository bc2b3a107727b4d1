"""Reads ggml's tensors from llama.cpp's memory. An address is valid until llama.cpp builds another graph."""

import ctypes
from collections.abc import Iterable

import numpy as np
from gguf import GGMLQuantizationType

from llmtop.engine.common.errors import EngineError
from llmtop.engine.ggml.graph import COMPUTE_FLAG, Graph, Tensor
from llmtop.engine.ggml.placement import Buffer
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.inference.backends.llamacpp.rpc import is_remote
from llmtop.engine.kernels.arrays import Floats

WEIGHTS_USAGE = 1  # in ggml_backend_buffer_usage


class Layout(ctypes.Structure):
    """The fields of `struct ggml_tensor`, as they lie in memory."""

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
    """Refuse a build whose tensors differ from `Layout`. The name comes last, so any change before it moves it."""
    blank = Layout()
    if library.ggml["ggml_get_name"](ctypes.addressof(blank)) != ctypes.addressof(blank) + Layout.name.offset:
        raise EngineError("This llama.cpp lays out its tensors in a new way. Update llmtop, or pass --trace-every 0.")


def buffer_name(library: Library, buffer: int) -> str:
    """Name a buffer. ggml numbers a remote one within its server, so that each server has an RPC0. This does not."""
    ggml = library.ggml
    name: str = ggml["ggml_backend_buffer_name"](buffer).decode(errors="replace")
    if not is_remote(name):
        return name
    device = ggml["ggml_backend_buft_get_device"](ggml["ggml_backend_buffer_get_type"](buffer))
    return f"{library.name_of(device)}[{library.description_of(device)}]"


def read_graph(library: Library, node_addresses: Iterable[int]) -> Graph:
    """Copy these nodes, and all the tensors that they refer to, into plain data."""
    graph, _ = read_graph_and_addresses(library, node_addresses)
    return graph


def read_buffer(library: Library, address: int) -> Buffer:
    """Describe the buffer that holds the tensor at this address."""
    buffer = Layout.from_address(address).buffer
    if not buffer:
        return Buffer(address=0, size=0, usage=0)
    size = library.ggml["ggml_backend_buffer_get_size"](buffer)
    return Buffer(address=buffer, size=size, usage=library.ggml["ggml_backend_buffer_get_usage"](buffer))


def read_graph_and_addresses(library: Library, node_addresses: Iterable[int]) -> tuple[Graph, list[int]]:
    """Read a graph, and give the address of each of its tensors too."""
    addresses: list[int] = []
    indices: dict[int, int] = {}

    def index_of(address: int) -> int:
        if address not in indices:
            indices[address] = len(addresses)
            addresses.append(address)
        return indices[address]

    ggml = library.ggml
    nodes = [index_of(address) for address in node_addresses]
    tensors: list[Tensor] = []
    while len(tensors) < len(addresses):  # Reading a tensor adds its sources to the addresses.
        address = addresses[len(tensors)]
        fields = Layout.from_address(address)
        buffer = fields.buffer
        tensor = Tensor(
            name=fields.name.decode(errors="replace"),
            op=ggml["ggml_op_desc"](address).decode(),
            type=ggml["ggml_type_name"](fields.type).decode(),
            shape=tuple(fields.ne),
            size=ggml["ggml_nbytes"](address),
            buffer=buffer_name(library, buffer) if buffer else "",
            is_host=ggml["ggml_backend_buffer_is_host"](buffer) if buffer else True,
            is_weight=ggml["ggml_backend_buffer_get_usage"](buffer) == WEIGHTS_USAGE if buffer else False,
            flags=fields.flags,
            sources=tuple(index_of(source) for source in fields.src if source),
            view_of=index_of(fields.view_src) if fields.view_src else None,
        )
        tensors.append(tensor)
    return Graph(tensors, nodes), addresses


def wait_for_result(library: Library, address: int) -> None:
    """Fetch one byte of a node's result. An RPC server does not say when it is done, but answers in order."""
    fields = Layout.from_address(address)
    if fields.data and fields.flags & COMPUTE_FLAG and 0 not in fields.ne:
        library.ggml["ggml_backend_tensor_get"](address, ctypes.create_string_buffer(1), 0, 1)


def read_values(library: Library, address: int) -> Floats | None:
    """Copy a node's result, if it is float32 and was computed. A branch that was not taken holds stale values."""
    fields = Layout.from_address(address)
    shape = list(reversed(fields.ne))
    if fields.type != GGMLQuantizationType.F32 or 0 in shape or not fields.flags & COMPUTE_FLAG:
        return None
    raw = np.empty(library.ggml["ggml_nbytes"](address), np.uint8)
    library.ggml["ggml_backend_tensor_get"](address, raw.ctypes.data, 0, len(raw))
    return np.ndarray(shape, np.float32, raw.data, strides=list(reversed(fields.nb))).ravel()
