"""How much of a model would fit on a GPU, counted from shapes."""

from msgspec import Struct

from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import LOOKED_UP, layer_of
from llmtop.engine.records.readings import DeviceCounters

RESERVE_BYTES = 1 << 30  # for scratch memory and the driver, which shapes do not tell; llama.cpp's --fit leaves as much


class GpuFit(Struct, kw_only=True):
    """What one GPU could hold by itself. As for llama.cpp's -ngl, the head counts as a layer, and goes first."""

    name: str
    description: str
    free_bytes: int
    reserve_bytes: int
    layers: int  # that fit
    all_layers: int
    weight_bytes: int  # of those that fit
    state_bytes: int  # their KV cache and recurrent state
    cpu_expert_layers: int | None  # the least --n-cpu-moe with which all layers fit; None if there is none


def fit_on(gpu: DeviceCounters, file: ModelFile, states: list[int]) -> GpuFit:
    """Count the layers that fit, from the last one back. `states` has each layer's bytes of cache."""
    weights = [0] * (len(states) + 1)  # The last entry is the head's.
    experts = [0] * len(states)
    for name, tensor in file.running_tensors().items():
        layer = layer_of(name)
        is_tied_head = name == "token_embd.weight" and "output.weight" not in file.tensors
        if layer is not None and layer < len(states):
            weights[layer] += tensor.data.nbytes
            if "_exps." in name:
                experts[layer] += tensor.data.nbytes
        elif layer is None and (is_tied_head or name not in LOOKED_UP):
            weights[-1] += tensor.data.nbytes
    free = max(0, (gpu.total_bytes or 0) - (gpu.used_bytes or 0))
    room = free - RESERVE_BYTES
    first = 0  # the first layer on the GPU
    while first < len(weights) and sum(weights[first:]) + sum(states[first:]) > room:
        first += 1
    # With --n-cpu-moe N, the experts of the first N layers stay on the processor.
    excess = sum(weights) + sum(states) - room
    enough = (count for count in range(len(experts) + 1) if sum(experts[:count]) >= excess)
    return GpuFit(
        name=gpu.name,
        description=gpu.description,
        free_bytes=free,
        reserve_bytes=RESERVE_BYTES,
        layers=len(weights) - first,
        all_layers=len(weights),
        weight_bytes=sum(weights[first:]),
        state_bytes=sum(states[first:]),
        cpu_expert_layers=next(enough, None) if any(experts) else None,
    )
