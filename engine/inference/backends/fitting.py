"""How long the context is, and whether all of it fits in memory, before anything is loaded."""

import platform
from typing import TYPE_CHECKING, NamedTuple

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import ALL_LAYERS, AUTO_LAYERS, DEFAULT_CONTEXT, MAX_CONTEXT, Settings
from llmtop.engine.machine.facts import free_memory
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import LOOKED_UP, footprint, layer_of, token_reads

if TYPE_CHECKING:
    from llmtop.engine.inference.backends.llamacpp.library import Device

GPU_MARGIN_BYTES = 1 << 30  # left free on each GPU for scratch memory and the driver, as llama.cpp's --fit does


class Demand(NamedTuple):
    """The bytes that a model puts in one kind of memory."""

    weights: int
    weights_per_token: int  # the part of them that one token reads
    state: int  # the KV cache of a full context, and recurrent state

    def __str__(self) -> str:
        return f"{gigabytes(self.weights)} of weights and {gigabytes(self.state)} of KV cache"


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def choose_context(file: ModelFile, wanted: int, needed: int) -> int:
    """Give the context that the user `wanted`, or else a default one that holds the `needed` tokens."""
    if needed > (wanted or MAX_CONTEXT):
        remedy = "Raise -c, or leave it out" if wanted else "Use fewer"
        raise InputError(f"This needs {needed:,} tokens of context, and has {wanted or MAX_CONTEXT:,}. {remedy}.")
    return wanted or max(needed, min(DEFAULT_CONTEXT, file.size(".context_length", DEFAULT_CONTEXT)))


def gpu_for(settings: Settings) -> "Device | None":
    """Find the GPU that is to hold layers. Without one, llama.cpp ignores --gpu-layers."""
    if settings.engine != "llama.cpp" or not settings.gpu_layers:
        return None
    from llmtop.engine.inference.backends.llamacpp.library import load_library

    library = load_library(settings.library)
    library.connect(settings.rpc)
    return library.gpu()


def split_demand(file: ModelFile, settings: Settings, gpu_layers: int) -> tuple[Demand, Demand]:
    """Give what stays in main memory, and what goes to the GPU.

    llama.cpp counts the output head as one more layer, and moves the last `gpu_layers`, each with its KV cache.
    """
    sizes = footprint(file, settings.cache_type, batch=settings.batch, windowed=settings.engine == "llama.cpp")
    head = file.size(".block_count", 0, least=0)
    first_on_gpu = 0 if gpu_layers < 0 else head + 1 - gpu_layers
    host_weights = host_reads = gpu_weights = gpu_reads = 0
    reads = token_reads(file)
    for name, tensor in file.running_tensors().items():
        layer = layer_of(name)
        is_tied_head = name == "token_embd.weight" and "output.weight" not in file.tensors
        is_input = name in LOOKED_UP and not is_tied_head  # embeddings always stay in main memory
        place = head if layer is None else layer
        if not is_input and place >= first_on_gpu:
            gpu_weights += tensor.data.nbytes
            gpu_reads += reads[name]
        else:
            host_weights += tensor.data.nbytes
            host_reads += reads[name]
    states = sizes.layer_states_at(settings.context)
    gpu_state = sum(size for layer, size in enumerate(states) if layer >= first_on_gpu)
    host = Demand(weights=host_weights, weights_per_token=host_reads, state=sum(states) - gpu_state)
    return host, Demand(weights=gpu_weights, weights_per_token=gpu_reads, state=gpu_state)


def choose_gpu_layers(file: ModelFile, settings: Settings) -> int:
    """Give the number of layers that the user wanted, which for `auto` is the most that fit."""
    gpu = gpu_for(settings) if settings.gpu_layers == AUTO_LAYERS else None
    if gpu is None:
        return settings.gpu_layers
    if not gpu.memory_bytes:  # It cannot tell its memory.
        return ALL_LAYERS
    room = gpu.free_bytes - gpu.cards * GPU_MARGIN_BYTES
    layers_with_head = file.size(".block_count", 0, least=0) + 1
    for layers in range(layers_with_head, 0, -1):
        _, demand = split_demand(file, settings, layers)
        if demand.weights + demand.state <= room:
            return layers
    return 0


def is_unified(settings: Settings) -> bool:
    """Tell whether the GPU's layers take main memory, as on Apple's chips. Other GPUs may have a part set aside."""
    return (platform.system(), platform.machine()) == ("Darwin", "arm64") and not settings.rpc


def check_fit(file: ModelFile, settings: Settings) -> str | None:
    """Refuse a model that overfills the GPU, or that would read the disk for every token.

    Return a warning if only idle weights do not fit, or if the user has asked to run the model anyway.
    """
    gpu = gpu_for(settings)
    host, device = split_demand(file, settings, settings.gpu_layers if gpu else 0)
    if gpu and is_unified(settings):
        host, _ = split_demand(file, settings, 0)
    free = free_memory()
    # A device that cannot tell its memory reports 0.
    if gpu and gpu.free_bytes and device.weights + device.state > gpu.free_bytes:
        problem = f"does not fit on {gpu.name}: {device}, and {gigabytes(gpu.free_bytes)} free"
        remedy = "fewer --gpu-layers or a smaller context (-c)"
    elif host.weights_per_token + host.state > free:
        problem = f"does not fit in memory: {host}, and {gigabytes(free)} free"
        remedy = "a smaller context (-c)" if host.weights_per_token < free else "a smaller model or quantization"
        with_windows = footprint(file, settings.cache_type).state_at(settings.context)
        if settings.engine == "numpy" and host.weights_per_token + with_windows <= free:
            remedy += " or --engine llama.cpp, which caches only the sliding windows"
    elif host.weights + host.state > free:
        return f"{host} exceed the {gigabytes(free)} that are free: expect paging."
    else:
        return None
    if settings.skip_memory_check:
        return f"The model {problem}. It runs because of --skip-memory-check."
    raise InputError(f"{file.path} {problem}. Use {remedy}, or try it anyway with --skip-memory-check.")
