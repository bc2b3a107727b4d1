"""Reads the probe's records from bytes. `c/records.h` defines their layouts."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from engine.ggml.graph import Graph, Tensor
from engine.ggml.placement import USAGE_WEIGHTS, Buffer
from engine.probe.records import (
    BatchBegun,
    BatchEnded,
    Build,
    Context,
    ContextFreed,
    DeviceDescribed,
    Gap,
    GraphDescribed,
    Pass,
    ProbeRecord,
    RawSpan,
    Remark,
    Sample,
    SamplerCloned,
    SamplerRetired,
    Split,
    Transfer,
)

REPACKING_BUFFERS = (b"CPU", b"AMX")  # They lie in the processor's memory, although ggml does not call them host.

RECORD_HEAD = struct.Struct("=II")
ADDRESS = struct.Struct("=Q")
TWO_ADDRESSES = struct.Struct("=QQ")
CONTEXT = struct.Struct("=Q4I")
GRAPH = struct.Struct("=QII4096s")
TENSOR = struct.Struct("=4q3Q10i4i64s32s16s48s")
SPAN = struct.Struct("=4i")
BATCH = struct.Struct("=QQII")
BATCH_END = struct.Struct("=QQq")
PASS = struct.Struct("=5Q6I")
SPLIT = struct.Struct("=QQ4i32s")
TRANSFER = struct.Struct("=3Q48s48s")
DEVICE = struct.Struct("=Q48s128s")
SAMPLE = struct.Struct("=4Qii")
GAP_RECORD = RECORD_HEAD.pack(1, 0)


def text(field: bytes) -> str:
    """Read a C string."""
    return field.partition(b"\0")[0].decode(errors="replace")


@lru_cache(maxsize=256)
def device_name(field: bytes) -> str:
    """Read a backend's or a buffer's name. A remote one has its address too: "RPC0[host:port]"."""
    return text(field).partition("[")[0]


def read_build(body: bytes) -> Build:
    values = dict(line.split("=", 1) for line in text(body).splitlines())
    version = values.pop("version")
    return Build(version, {name: value == "1" for name, value in values.items()})


def read_graph(body: bytes) -> GraphDescribed:
    graph_id, nodes, _, path = GRAPH.unpack_from(body)
    tensors = []
    buffers = []
    for fields in TENSOR.iter_unpack(body[GRAPH.size :]):
        size, buffer, buffer_size = fields[4:7]
        view_of, flags, is_host, usage, name, op, type_name, buffer_name = fields[17:]
        tensor = Tensor(
            name=text(name),
            op=text(op),
            type=text(type_name),
            shape=fields[:4],
            size=size,
            buffer=text(buffer_name),
            is_host=bool(is_host) or buffer_name.startswith(REPACKING_BUFFERS),
            is_weight=usage == USAGE_WEIGHTS,
            flags=flags,
            sources=tuple(source for source in fields[7:17] if source >= 0),
            view_of=view_of if view_of >= 0 else None,
        )
        tensors.append(tensor)
        buffers.append(Buffer(buffer, buffer_size, usage))
    return GraphDescribed(graph_id, text(path), Graph(tensors, list(range(nodes))), buffers)


def read_spans(body: bytes) -> list[RawSpan]:
    return [RawSpan(*fields) for fields in SPAN.iter_unpack(body)]


def read_batch(body: bytes) -> BatchBegun:
    context, start, threads, _ = BATCH.unpack_from(body)
    return BatchBegun(context, start, threads, read_spans(body[BATCH.size :]))


def read_pass(body: bytes) -> Pass:
    head = PASS.unpack_from(body)
    context, scheduler, graph, start, end, tokens, outputs, threads, split_count, stamp_count, _ = head
    stamps_at = PASS.size + split_count * SPLIT.size
    all_stamps = np.frombuffer(body, np.int64, stamp_count, stamps_at)
    splits = []
    used = 0
    for began, ended, first_node, nodes, count, is_stepped, backend in SPLIT.iter_unpack(body[PASS.size : stamps_at]):
        stamps = all_stamps[used : used + count]
        splits.append(Split(began, ended, first_node, nodes, stamps, bool(is_stepped), device_name(backend)))
        used += count
    spans = read_spans(body[stamps_at + all_stamps.nbytes :])
    return Pass(context, scheduler, graph, start, end, tokens, outputs, threads, splits, spans)


def read_transfer(body: bytes) -> Transfer:
    start, end, size, source, target = TRANSFER.unpack(body)
    return Transfer(start, end, size, device_name(source), device_name(target))


def read_device(body: bytes) -> DeviceDescribed:
    total_bytes, name, description = DEVICE.unpack(body)
    return DeviceDescribed(device_name(name), text(description), total_bytes or None)


# The keys are the values of `enum record_kind`.
READERS: dict[int, Callable[[bytes], ProbeRecord]] = {
    1: lambda _: Gap(),
    2: lambda body: Remark(text(body)),
    3: read_build,
    4: lambda body: Context(*CONTEXT.unpack(body)),
    5: lambda body: ContextFreed(*ADDRESS.unpack(body)),
    6: read_graph,
    7: read_batch,
    8: lambda body: BatchEnded(*BATCH_END.unpack(body)),
    9: read_pass,
    10: read_transfer,
    11: lambda body: Sample(*SAMPLE.unpack(body)),
    12: lambda body: SamplerCloned(*TWO_ADDRESSES.unpack(body)),
    13: lambda body: SamplerRetired(*ADDRESS.unpack(body)),
    14: read_device,
}


def read_records(data: bytes) -> Iterator[ProbeRecord]:
    """Read whole records, as a ring holds them."""
    offset = 0
    while offset < len(data):
        kind, size = RECORD_HEAD.unpack_from(data, offset)
        offset += RECORD_HEAD.size + size
        yield READERS[kind](data[offset - size : offset])
