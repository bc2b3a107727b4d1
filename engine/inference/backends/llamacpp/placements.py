"""Tells what of the model lies on each device."""

from collections.abc import Iterable

from msgspec.structs import replace

from engine.ggml.placement import placements_of
from engine.inference.backends.llamacpp.library import Library
from engine.inference.backends.llamacpp.nodes import read_buffer, read_graph_and_addresses
from engine.records.descriptions import Placement


def read_placements(library: Library, node_addresses: Iterable[int]) -> list[Placement]:
    """Read the buffers of a single token's graph, and add each GPU's name and capacity."""
    graph, addresses = read_graph_and_addresses(library, node_addresses)
    buffers = [read_buffer(library, address) for address in addresses]
    gpus = {library.name_of(device): library.describe(device) for device in library.gpus()}
    placements = []
    for placement in placements_of(graph, buffers):
        if gpu := gpus.get(placement.device):
            placements.append(replace(placement, description=gpu.name, total_bytes=gpu.memory_bytes or None))
        else:
            placements.append(placement)
    return placements
