"""What a model reads and remembers, counted from its header alone, for any architecture."""

import re
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.summary import largest
from llmtop.engine.model.windows import cached_positions, sliding_windows

LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight")  # a token reads one row
FLOAT32_BYTES = 4
ATTENTION_TENSORS = ("attn_k", "attn_v", "attn_qkv", "attn_kv_a_mqa")


class LayerState(NamedTuple):
    """What one layer remembers of the context."""

    cache_per_token: int  # bytes of keys and values
    window: int | None
    recurrent_bytes: int


class Footprint(NamedTuple):
    """The bytes that a model reads for a token, and those that it keeps of the context."""

    bytes_per_token: int  # of weights
    layers: list[LayerState]
    batch: int = 0  # which a windowed cache holds besides its window; 0 for llama.cpp's default

    @property
    def cache_per_token(self) -> int:
        """The bytes that a token adds to the KV cache, until the first window is full."""
        return sum(layer.cache_per_token for layer in self.layers)

    @property
    def recurrent_bytes(self) -> int:
        return sum(layer.recurrent_bytes for layer in self.layers)

    def layer_states_at(self, position: int) -> list[int]:
        """Give each layer's bytes of KV cache and recurrent state, with `position` tokens in the context."""
        return [
            layer.cache_per_token * cached_positions(position, layer.window, self.batch) + layer.recurrent_bytes
            for layer in self.layers
        ]

    def state_at(self, position: int) -> int:
        """Give the bytes of KV cache and recurrent state of all layers together."""
        return sum(self.layer_states_at(position))


def layer_of(tensor_name: str) -> int | None:
    """Give the number of the layer that a tensor belongs to, if it belongs to one."""
    match = re.match(r"blk\.(\d{1,9})\.", tensor_name)
    return int(match[1]) if match else None


def token_reads(file: ModelFile) -> dict[str, int]:
    """Give the bytes that one token reads of each running tensor."""
    experts = largest(file, ".expert_count") or 1
    used = largest(file, ".expert_used_count") or 1
    encoder = file.encoder_tensors()
    reads = {}
    for name, tensor in file.running_tensors().items():
        if name in LOOKED_UP:
            reads[name] = tensor.data.shape[1]
            if name == "token_embd.weight" and "output.weight" not in file.tensors:  # it is the head too
                reads[name] += tensor.data.nbytes
        elif name in encoder:
            reads[name] = 0
        elif "_exps." in name:
            reads[name] = tensor.data.nbytes * used // experts
        else:
            reads[name] = tensor.data.nbytes
    return reads


def cache_reads(file: ModelFile, sizes: Footprint, position: int) -> int:
    """Give the bytes of KV cache and recurrent state that a token reads when it sees `position` tokens."""
    total = sizes.recurrent_bytes
    owners = sizes.layers[: own_caches(file)] if sizes.layers else []
    for number, layer in enumerate(sizes.layers):
        source = layer
        if number >= len(owners):  # It reads the cache of the last earlier layer of its own kind.
            source = next((other for other in reversed(owners) if other.window == layer.window), layer)
        total += source.cache_per_token * min(position, layer.window or position)
    return total


def own_caches(file: ModelFile) -> int:
    """Give the number of layers that store keys and values. Any later ones share those."""
    return max(0, file.layers - (largest(file, ".attention.shared_kv_layers") or 0))


def cached_elements(file: ModelFile, layer: int, heads: int, kv_heads: int, *, slides: bool) -> int:
    """Give the number of key and value elements that a layer stores for a token."""
    tensors = {name: file.tensors.get(f"blk.{layer}.{name}.weight") for name in ATTENTION_TENSORS}
    if latent := tensors["attn_kv_a_mqa"]:  # Latent attention stores one compressed vector for both.
        return len(latent.data)
    if keys := tensors["attn_k"]:
        values = tensors["attn_v"] or keys
        return len(keys.data) + len(values.data)
    is_recurrent = f"blk.{layer}.ssm_a" in file.tensors
    if not tensors["attn_qkv"] or is_recurrent:
        return 0

    # A fused matrix does not show where its parts end, so the sizes come from the metadata.
    head_size = (largest(file, ".embedding_length") or 0) // max(1, heads)
    lengths = 0
    for key in (".attention.key_length", ".attention.value_length"):
        windowed_length = largest(file, f"{key}_swa") if slides else None  # Gemma 4's windowed heads are smaller.
        lengths += windowed_length or largest(file, key) or head_size
    return kv_heads * lengths


def recurrent_elements(file: ModelFile, layer: int) -> int:
    """Give the number of elements in the state of a recurrent layer, or 0 for a layer that attends."""
    convolution = file.tensors.get(f"blk.{layer}.ssm_conv1d.weight")  # [channels, taps]
    convolution = convolution or file.tensors.get(f"blk.{layer}.shortconv.conv.weight")
    if convolution is None:
        return 0
    channels = len(convolution.data)
    past_inputs = convolution.weights - channels  # Each channel keeps an input for every tap but the newest.
    inner_size = largest(file, ".ssm.inner_size") or 0
    state_size = largest(file, ".ssm.state_size") or 0
    return past_inputs + inner_size * state_size


def footprint(file: ModelFile, cache_type: str = "f16", *, batch: int = 0, windowed: bool = True) -> Footprint:
    """Count as llama.cpp caches. Without `windowed`, every layer keeps the whole context, as in the numpy engine."""
    bytes_per_token = sum(token_reads(file).values())
    if not file.has(".block_count"):
        return Footprint(bytes_per_token, [])
    heads = file.per_layer(".attention.head_count", 0)
    kv_heads = file.per_layer(".attention.head_count_kv", max(heads))
    windows = sliding_windows(file)
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[cache_type.upper()]]
    layers = []
    for layer in range(file.layers):
        elements = 0
        if layer < own_caches(file):
            elements = cached_elements(file, layer, heads[layer], kv_heads[layer], slides=layer in windows)
        state = LayerState(
            cache_per_token=elements * block_bytes // block,
            window=windows.get(layer) if windowed else None,
            recurrent_bytes=FLOAT32_BYTES * recurrent_elements(file, layer),
        )
        layers.append(state)
    return Footprint(bytes_per_token, layers, batch)
