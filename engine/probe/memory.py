"""Sums the buffers that a process's graphs use, by device and by purpose."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from llmtop.engine.ggml.placement import USAGE_COMPUTE, USAGE_WEIGHTS, device_of
from llmtop.engine.probe.records import GraphDescribed

Purpose = Literal["weights", "state", "scratch"]
PURPOSE_BY_USAGE: dict[int, Purpose] = {USAGE_WEIGHTS: "weights", USAGE_COMPUTE: "scratch"}


class Holding(NamedTuple):
    """One buffer of a context."""

    device: str  # as ggml has it: CPU, CUDA0
    purpose: Purpose
    size: int


def holdings_of(described: GraphDescribed) -> dict[int, Holding]:
    """List a graph's buffers by address. One that holds neither weights nor results is a KV cache or a state."""
    holdings = {}
    for tensor, buffer in zip(described.graph.tensors, described.buffers, strict=True):
        if buffer.address and buffer.address not in holdings:
            device = device_of(tensor)
            holdings[buffer.address] = Holding(device, PURPOSE_BY_USAGE.get(buffer.usage, "state"), buffer.size)
    return holdings


def total_bytes(holdings: Iterable[dict[int, Holding]]) -> Counter[tuple[str, Purpose]]:
    """Sum the buffers of several graphs. One that they share counts once."""
    distinct = {address: holding for some in holdings for address, holding in some.items()}
    totals: Counter[tuple[str, Purpose]] = Counter()
    for holding in distinct.values():
        totals[holding.device, holding.purpose] += holding.size
    return totals
