"""Tells what of a model lies on each device, from the buffers that its graphs use."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llmtop.engine.ggml.graph import Graph, Tensor
from llmtop.engine.records.descriptions import Placement

# These are values of ggml's `enum ggml_backend_buffer_usage`.
USAGE_WEIGHTS = 1
USAGE_COMPUTE = 2
PROCESSOR = "CPU"

LAYER = re.compile(r"blk\.(\d+)\.")
MIXING_WEIGHT = re.compile(r"blk\.\d+\.(?:attn_|ssm_|shortconv|time_mix)")
EXPERT_WEIGHT = re.compile(r"blk\.\d+\.ffn_\w+exps\.")
HEAD_WEIGHTS = ("output.weight", "token_embd.weight")  # A model with tied embeddings multiplies by the second.


class Buffer(NamedTuple):
    """One of ggml's allocations. A tensor that has none has the address 0."""

    address: int
    size: int
    usage: int


class Weight(NamedTuple):
    """A weight, and the buffer that holds it."""

    tensor: Tensor
    buffer: Buffer
    is_looked_up: bool


def device_of(tensor: Tensor) -> str:
    """Name the device that holds a tensor. A remote one's buffer has its address too: "RPC0[host:port]"."""
    return PROCESSOR if tensor.is_host else tensor.buffer.partition("[")[0]


def layers_of(weights: list[Weight], kind: re.Pattern[str]) -> tuple[int, ...]:
    """List the layers that have a matrix of some kind among these weights."""
    layers = set()
    for weight in weights:
        is_matrix = weight.tensor.shape[1] > 1
        if is_matrix and kind.match(weight.tensor.name) and (layer := LAYER.match(weight.tensor.name)):
            layers.add(int(layer[1]))
    return tuple(sorted(layers))


def bytes_held(weights: list[Weight]) -> int:
    """Sum the buffers of some weights.

    A buffer that maps the file also spans the weights that went to other devices, so only its own tensors count.
    """
    mapped = {weight.tensor.name: weight.tensor.size for weight in weights if "Mapped" in weight.tensor.buffer}
    allocated = {weight.buffer for weight in weights if "Mapped" not in weight.tensor.buffer}
    return sum(mapped.values()) + sum(buffer.size for buffer in allocated)


class Inventory:
    """All that the graphs of one model have shown.

    One graph may not show everything: a large batch reads a device's copies of the weights that lie on the processor.
    """

    def __init__(self) -> None:
        self.weights: dict[tuple[str, bool], Weight] = {}  # by name, and by whether it is looked up
        self.states: dict[Buffer, str] = {}  # the device of each
        self.scratch: dict[tuple[str, str], int] = {}  # bytes, by the device and the buffer's name

    def add(self, graph: Graph, buffers: Sequence[Buffer]) -> None:
        """Take stock of a graph, which replaces what earlier ones showed. `buffers` has one for each of its tensors."""
        states = {}
        for tensor, buffer in zip(graph.tensors, buffers, strict=True):
            if buffer.usage == USAGE_COMPUTE:
                self.scratch[device_of(tensor), tensor.buffer] = buffer.size
            elif buffer.address and buffer.usage != USAGE_WEIGHTS:
                states[buffer] = device_of(tensor)
            for source in tensor.sources:
                if buffers[source].usage == USAGE_WEIGHTS and graph.tensors[source].view_of is None:
                    weight = Weight(graph.tensors[source], buffers[source], is_looked_up=tensor.op == "GET_ROWS")
                    self.weights[weight.tensor.name, weight.is_looked_up] = weight
        self.states = states or self.states

    def placements(self) -> list[Placement]:
        """List the processor first, and then the devices by name."""
        devices = {device_of(weight.tensor) for weight in self.weights.values()}
        devices |= {*self.states.values(), *(device for device, _ in self.scratch)}
        return [self.placement(device) for device in sorted(devices, key=lambda name: (name != PROCESSOR, name))]

    def placement(self, device: str) -> Placement:
        """Sum up the weights, caches and scratch memory of one device."""
        weights = [weight for weight in self.weights.values() if device_of(weight.tensor) == device]
        computed_with = {weight.tensor.name for weight in weights if not weight.is_looked_up}
        return Placement(
            device=device,
            layers=layers_of(weights, MIXING_WEIGHT),
            expert_layers=layers_of(weights, EXPERT_WEIGHT),
            has_head=not computed_with.isdisjoint(HEAD_WEIGHTS),
            weight_bytes=bytes_held(weights),
            embedding_bytes=sum(weight.tensor.size for weight in weights if weight.tensor.name not in computed_with),
            expert_bytes=sum(weight.tensor.size for weight in weights if EXPERT_WEIGHT.match(weight.tensor.name)),
            state_bytes=sum(buffer.size for buffer, holder in self.states.items() if holder == device),
            scratch_bytes=sum(size for (holder, _), size in self.scratch.items() if holder == device),
        )


def placements_of(graph: Graph, buffers: Sequence[Buffer]) -> list[Placement]:
    """Give the placements that one graph shows. That of a single token shows all."""
    inventory = Inventory()
    inventory.add(graph, buffers)
    return inventory.placements()
