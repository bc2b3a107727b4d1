"""Describes a build of llama.cpp for a recording's header."""

from collections.abc import Iterable

from msgspec.structs import replace

from llmtop.engine.common.settings import Settings
from llmtop.engine.ggml.placement import placements_of
from llmtop.engine.inference.backends.llamacpp.library import Device, Library
from llmtop.engine.inference.backends.llamacpp.nodes import read_buffer, read_graph_and_addresses
from llmtop.engine.records.descriptions import EngineInfo, Placement


def describe_engine(library: Library, asked: Settings, gpu: Device | None) -> EngineInfo:
    """Describe the build and its GPU, with notes on whatever will differ from what the user may expect."""
    notes = []
    if asked.gpu_layers and not gpu:
        notes.append("This llama.cpp has no usable GPU, so it runs on the processor.")
    if not gpu and (idle := library.gpus()):
        names = ", ".join(map(library.description_of, idle))
        notes.append(
            f"No layer is on {names}. Use --gpu-layers all, or --gpu-layers auto for as many as fit in free memory."
        )
    if gpu and asked.rpc and asked.trace_every != 0:
        notes.append("Each node of a remote device includes a round trip, so its small stages look too large.")
    if asked.delay:
        notes.append("On llama.cpp, --delay leaves out the steps that take several tokens, such as a prompt's.")
    instructions, missing = library.instructions()
    return EngineInfo(
        name="llama.cpp",
        version=library.version,
        instructions=instructions,
        features=library.features,
        missing_instructions=missing,
        device=gpu.name if gpu else None,
        device_bytes=gpu.memory_bytes if gpu else None,
        notes=tuple(notes),
    )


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
