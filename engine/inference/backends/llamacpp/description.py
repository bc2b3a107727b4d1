"""Describes a build of llama.cpp for a recording's header."""

from engine.inference.backends.llamacpp.library import Device, Library
from engine.records.descriptions import EngineInfo
from engine.settings import Settings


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
