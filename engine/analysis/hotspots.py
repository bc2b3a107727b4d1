"""Rows of a stage table: totals summed by group, by stage or by layer."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.report_format import Bound, Hotspot, Layer
from llmtop.engine.analysis.totals import Totals, ratio
from llmtop.engine.records.descriptions import Peaks
from llmtop.engine.records.stages import HOST, Stage

K = TypeVar("K", bound=Hashable)
FLOAT_TYPES = ("F32", "F16", "BF16")
SHORT_CALL_NS = 20_000  # In a shorter call, starting the threads and waiting for them can outweigh the work.
FAR_FROM_A_ROOF = 0.35  # of efficiency
BEYOND_THE_ROOF = 1.15  # Such a stage read from a cache, or memory is faster now. Its roof is then not known.
OUTLIER_DEVIATION = 0.15  # of a layer's time, from that of the median layer


def gather(totals: Totals, key: Callable[[Stage], K], chosen: Callable[[Stage], bool]) -> dict[K, list[int]]:
    """Group the numbers of the chosen stages that ran, by their key."""
    members = defaultdict(list)
    for number in np.flatnonzero(totals.calls).tolist():
        if chosen(totals.stages[number]):
            members[key(totals.stages[number])].append(number)
    return members


def labels_on_host(totals: Totals) -> set[str]:
    """Give the labels of the stages that ran on the processor."""
    return set(gather(totals, lambda stage: stage.label, lambda stage: stage.device == HOST))


def row_name(stage: Stage, on_host: set[str]) -> str:
    """Name a stage's row. What also ran on a device gets a second row, so that the processor's keeps its roof."""
    if stage.device != HOST and stage.label in on_host:
        return f"{stage.label} (device)"
    return stage.label


def by_label(totals: Totals, focus: str) -> dict[str, list[int]]:
    """Gather the stages in the focus by the names of their rows."""
    on_host = labels_on_host(totals)
    return gather(totals, lambda stage: row_name(stage, on_host), lambda stage: in_focus(stage, focus))


def multiplies_integers(stage: Stage) -> bool:
    """Tell whether a stage's roof is that of 8-bit arithmetic, and not that of floats."""
    quantized = bool(stage.tensors) and stage.tensors[0].type not in FLOAT_TYPES
    return stage.matmul and quantized and stage.kernel not in ("numpy", "general")


def reads_memory(stage: Stage) -> bool:
    """Weights, the KV cache and recurrent state come from memory. A pass's own results stay in the cache."""
    return bool(stage.matmul or stage.cost.bytes.per_position or (stage.cost.bytes.fixed and not stage.tensors))


def roofs_ns(totals: Totals, members: list[int], peaks: Peaks) -> tuple[np.ndarray, np.ndarray]:
    """Give the least time that memory allows each of these stages, and the least that arithmetic does."""
    stages = [totals.stages[member] for member in members]
    rates = [peaks.integer_gop_s if multiplies_integers(stage) else peaks.gflop_s for stage in stages]
    return totals.bytes[members] * list(map(reads_memory, stages)) / peaks.gb_s, totals.flops[members] / rates


def hotspot(totals: Totals, name: str, members: list[int], peaks: Peaks | None) -> Hotspot:
    """Sum the stages numbered `members` into one row. Only stages on the processor are held against its peaks."""
    stages = [totals.stages[member] for member in members]
    ns = float(totals.ns[members].sum())
    calls = float(totals.calls[members].sum())
    size = float(totals.bytes[members].sum())
    flops = float(totals.flops[members].sum())
    macs = flops / 2  # Each is a multiplication and an addition.
    devices = sorted({stage.device for stage in stages})
    matmul = all(stage.matmul for stage in stages)
    bound: Bound | None = None
    efficiency = None
    if peaks and devices == [HOST]:
        memory_ns, compute_ns = roofs_ns(totals, members, peaks)
        efficiency = ratio(np.maximum(memory_ns, compute_ns).sum(), ns)
        if (efficiency or 0) > BEYOND_THE_ROOF:
            efficiency = None
        elif (efficiency or 0) < FAR_FROM_A_ROOF and ns / calls < SHORT_CALL_NS:
            bound = "overhead"
        elif efficiency:
            bound = "memory" if memory_ns.sum() >= compute_ns.sum() else "compute"
    return Hotspot(
        name=name,
        group=stages[0].group,
        matmul=matmul,
        calls=int(calls),
        total_ms=ns / 1e6,
        ms_per_token=ratio(ns, totals.tokens, 1e-6),
        share=ns / totals.wall_ns,
        mean_us=ns / calls / 1e3,
        min_us=float(totals.least_ns[members].min()) / 1e3,
        max_us=float(totals.most_ns[members].max()) / 1e3,
        bytes_per_token=ratio(size, totals.tokens),
        macs_per_token=ratio(macs, totals.tokens),
        gb_s=ratio(size, ns),
        gflop_s=ratio(flops, ns),
        ns_per_weight=ratio(ns, macs) if matmul else None,
        intensity=ratio(flops, size),
        bound=bound,
        efficiency=efficiency,
        kernel=" + ".join(sorted({stage.kernel for stage in stages})),
        device=" + ".join(devices),
        types=sorted({stage.tensors[0].type for stage in stages if stage.tensors}),
        parts=list(stages[0].parts) if all(stage.parts == stages[0].parts for stage in stages) else [],
    )


def hotspots(totals: Totals, members: dict[str, list[int]], peaks: Peaks | None) -> list[Hotspot]:
    """Make a row of each group of stages, the largest first."""
    return sorted((hotspot(totals, name, some, peaks) for name, some in members.items()), key=lambda row: -row.share)


def typical_ns(totals: Totals, ns: np.ndarray) -> np.ndarray:
    """For each stage, the median of its times `ns` over the layers in which it has the same types and cost."""
    typical = ns.copy()
    alike = gather(totals, lambda stage: (stage.label, stage.cost, stage.device), lambda stage: stage.layer is not None)
    for members in alike.values():
        typical[members] = statistics.median(ns[members].tolist())
    return typical


def layer_rows(totals: Totals, focus: str) -> list[Layer]:
    """Sum the stages of each layer, and hold each sum against the same stages in other layers.

    Layers are compared by their median times, since a stall in one token says nothing about the layer that it hit.
    """
    rows = []
    typical = typical_ns(totals, totals.median_ns)
    layers = gather(totals, lambda s: (s.stack, s.layer or 0), lambda s: s.layer is not None and in_focus(s, focus))
    for (stack, layer), members in sorted(layers.items()):
        ns = float(totals.ns[members].sum())
        deviation = float(totals.median_ns[members].sum()) / float(typical[members].sum()) - 1
        rows.append(
            Layer(
                stack=stack,
                layer=layer,
                ms_per_token=ratio(ns, totals.tokens, 1e-6),
                share=ns / totals.wall_ns,
                gb_s=ratio(totals.bytes[members].sum(), ns),
                deviation=deviation,
                outlier=abs(deviation) > OUTLIER_DEVIATION,
            )
        )
    return rows
