"""Reads the probe's records from bytes. `c/records.h` defines their layouts."""

import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from llmtop.engine.ggml.graph import Graph, Tensor
from llmtop.engine.ggml.placement import USAGE_WEIGHTS, Buffer
from llmtop.engine.probe.records import (
    BatchBegun,
    BatchEnded,
    Build,
    Context,
    ContextFreed,
    DeviceDescribed,
    Gap,
    GraphDescribed,
    Kernels,
    Pass,
    ProbeRecord,
    Prompt,
    RawSpan,
    Remark,
    Sample,
    SamplerCloned,
    SamplerRetired,
    Split,
    Transfer,
)

REPACKING_BUFFERS = (b"CPU", b"AMX")  # They lie in the processor's memory, although ggml does not call them host.


class RecordKind(IntEnum):
    """The values of `enum record_kind`."""

    GAP = 1
    NOTICE = 2
    BUILD = 3
    CONTEXT = 4
    CONTEXT_FREED = 5
    GRAPH = 6
    BATCH = 7
    BATCH_END = 8
    PASS = 9
    TRANSFER = 10
    SAMPLE = 11
    SAMPLER_CLONED = 12
    SAMPLER_RETIRED = 13
    DEVICE = 14
    PROMPT = 15
    KERNELS = 16


RECORD_HEAD = struct.Struct("=II")
ADDRESS = struct.Struct("=Q")
TWO_ADDRESSES = struct.Struct("=QQ")
CONTEXT = struct.Struct("=Q4I")
GRAPH = struct.Struct("=QII4096s")
SHAPE = struct.Struct("=4q")
SOURCES = struct.Struct("=10i")
# A tensor's two arrays come out as bytes, so that each field of `struct tensor_record` is one value.
TENSOR = struct.Struct(f"={SHAPE.size}s3Q{SOURCES.size}s4i64s32s16s48s")
SPAN = struct.Struct("=4i")
BATCH = struct.Struct("=QQII")
BATCH_END = struct.Struct("=QQq")
PASS = struct.Struct("=5Q6I")
SPLIT = struct.Struct("=QQ4i32s")
TRANSFER = struct.Struct("=3Q48s48s")
DEVICE = struct.Struct("=Q48s128s")
PROMPT = struct.Struct("=QII")
ENDS_MESSAGE = np.uint32(1)  # a bit of a prompt's hash
SAMPLE = struct.Struct("=4Qii")
KERNEL = np.dtype([("node", np.int32), ("nodes", np.int32), ("ns", np.int64)])
GAP_RECORD = RECORD_HEAD.pack(RecordKind.GAP, 0)


def text(field: bytes) -> str:
    """Read a C string."""
    return field.partition(b"\0")[0].decode(errors="replace")


@lru_cache(maxsize=256)
def device_name(field: bytes) -> str:
    """Read a backend's or a buffer's name. A remote one has its address too: "RPC0[host:port]".

    Under -sm tensor, a name may list all devices: "Meta(CUDA0,CUDA1)".
    """
    return text(field).partition("[")[0].partition("(")[0]


def read_build(body: bytes) -> Build:
    """Read lines of NAME=VALUE: ggml's version, and 1 or 0 for each instruction set."""
    values = dict(line.split("=", 1) for line in text(body).splitlines())
    version = values.pop("version")
    return Build(version, {name: value == "1" for name, value in values.items()})


def read_tensor(fields: tuple[Any, ...]) -> tuple[Tensor, Buffer]:
    """Make a tensor and its buffer of the fields of one `struct tensor_record`. A link to no tensor is -1."""
    shape, size, buffer, buffer_size, sources, view_of, flags, is_host, usage, name, op, type_name, buffer_name = fields
    tensor = Tensor(
        name=text(name),
        op=text(op),
        type=text(type_name),
        shape=SHAPE.unpack(shape),
        size=size,
        buffer=text(buffer_name).partition("(")[0],
        is_host=bool(is_host) or buffer_name.startswith(REPACKING_BUFFERS),
        is_weight=usage == USAGE_WEIGHTS,
        flags=flags,
        sources=tuple(source for source in SOURCES.unpack(sources) if source >= 0),
        view_of=view_of if view_of >= 0 else None,
    )
    return tensor, Buffer(buffer, buffer_size, usage)


def read_graph(body: bytes) -> GraphDescribed:
    """Read a graph's head and the tensors after it. The first tensors are its nodes, in the order in which they run."""
    graph_id, node_count, _tensor_count, path = GRAPH.unpack_from(body)
    tensors = []
    buffers = []
    for fields in TENSOR.iter_unpack(body[GRAPH.size :]):
        tensor, buffer = read_tensor(fields)
        tensors.append(tensor)
        buffers.append(buffer)
    return GraphDescribed(graph_id, text(path), Graph(tensors, list(range(node_count))), buffers)


def read_spans(body: bytes) -> list[RawSpan]:
    return [RawSpan(*fields) for fields in SPAN.iter_unpack(body)]


def read_batch(body: bytes) -> BatchBegun:
    context, start, threads, span_count = BATCH.unpack_from(body)
    hashes_at = BATCH.size + span_count * SPAN.size
    spans = read_spans(body[BATCH.size : hashes_at])
    return BatchBegun(context, start, threads, spans, np.frombuffer(body, np.uint32, offset=hashes_at))


def read_prompt(body: bytes) -> Prompt:
    arrival, tokens, _text_bytes = PROMPT.unpack_from(body)
    marked = np.frombuffer(body, np.uint32, tokens, PROMPT.size)
    ends = np.flatnonzero(marked & ENDS_MESSAGE)
    return Prompt(arrival, marked & ~ENDS_MESSAGE, ends, body[PROMPT.size + marked.nbytes :])


def read_pass(body: bytes) -> Pass:
    """Read a pass's head, then its splits, then the stamps of one split after the other, and then its spans."""
    head = PASS.unpack_from(body)
    context, scheduler, graph, start, end, tokens, outputs, threads, split_count, stamp_count, span_count = head
    stamps_at = PASS.size + split_count * SPLIT.size
    all_stamps = np.frombuffer(body, np.int64, stamp_count, stamps_at)
    splits = []
    used = 0
    for began, ended, first_node, nodes, count, is_stepped, backend in SPLIT.iter_unpack(body[PASS.size : stamps_at]):
        stamps = all_stamps[used : used + count]
        splits.append(Split(began, ended, first_node, nodes, stamps, bool(is_stepped), device_name(backend)))
        used += count
    spans_at = stamps_at + all_stamps.nbytes
    hashes_at = spans_at + span_count * SPAN.size
    spans = read_spans(body[spans_at:hashes_at])
    hashes = np.frombuffer(body, np.uint32, offset=hashes_at)
    return Pass(context, scheduler, graph, start, end, tokens, outputs, threads, splits, spans, hashes)


def read_kernels(body: bytes) -> Kernels:
    (split_start,) = ADDRESS.unpack_from(body)
    kernels = np.frombuffer(body, KERNEL, offset=ADDRESS.size)
    return Kernels(split_start, kernels[kernels["node"] >= 0])


def read_transfer(body: bytes) -> Transfer:
    start, end, size, source, target = TRANSFER.unpack(body)
    return Transfer(start, end, size, device_name(source), device_name(target))


def read_device(body: bytes) -> DeviceDescribed:
    total_bytes, name, description = DEVICE.unpack(body)
    return DeviceDescribed(device_name(name), text(description), total_bytes or None)


READERS: dict[int, Callable[[bytes], ProbeRecord]] = {
    RecordKind.GAP: lambda _: Gap(),
    RecordKind.NOTICE: lambda body: Remark(text(body)),
    RecordKind.BUILD: read_build,
    RecordKind.CONTEXT: lambda body: Context(*CONTEXT.unpack(body)),
    RecordKind.CONTEXT_FREED: lambda body: ContextFreed(*ADDRESS.unpack(body)),
    RecordKind.GRAPH: read_graph,
    RecordKind.BATCH: read_batch,
    RecordKind.BATCH_END: lambda body: BatchEnded(*BATCH_END.unpack(body)),
    RecordKind.PASS: read_pass,
    RecordKind.TRANSFER: read_transfer,
    RecordKind.SAMPLE: lambda body: Sample(*SAMPLE.unpack(body)),
    RecordKind.SAMPLER_CLONED: lambda body: SamplerCloned(*TWO_ADDRESSES.unpack(body)),
    RecordKind.SAMPLER_RETIRED: lambda body: SamplerRetired(*ADDRESS.unpack(body)),
    RecordKind.DEVICE: read_device,
    RecordKind.PROMPT: read_prompt,
    RecordKind.KERNELS: read_kernels,
}


def read_records(data: bytes) -> Iterator[ProbeRecord]:
    """Read whole records, as a ring holds them."""
    offset = 0
    while offset < len(data):
        kind, size = RECORD_HEAD.unpack_from(data, offset)
        body_start = offset + RECORD_HEAD.size
        offset = body_start + size
        yield READERS[kind](data[body_start:offset])
