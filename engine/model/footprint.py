"""What a model reads and remembers, counted from its header alone, for any architecture."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.model.file import ModelFile
from engine.model.summary import largest

LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight", "position_embd.weight")  # a token reads one row
ATTENTION_TENSORS = ("attn_k", "attn_qkv", "attn_kv_a_mqa")


class Footprint(NamedTuple):
    bytes_per_token: int  # of weights
    cache_per_token: int
    recurrent_bytes: int

    def state_at(self, position: int) -> int:
        return position * self.cache_per_token + self.recurrent_bytes


def weight_bytes_per_token(file: ModelFile) -> int:
    experts = largest(file, ".expert_count") or 1
    used = largest(file, ".expert_used_count") or 1
    total, once = 0, file.encoder_tensors()
    for name, tensor in file.running_tensors().items():
        if name in LOOKED_UP:
            is_head = name == "token_embd.weight" and "output.weight" not in file.tensors
            total += tensor.data.shape[1] + is_head * tensor.data.nbytes
        elif name not in once:
            total += tensor.data.nbytes * used // experts if "_exps." in name else tensor.data.nbytes
    return total


def cached_elements(file: ModelFile, layer: int, heads: int, kv_heads: int) -> int:
    tensors = {name: file.tensors.get(f"blk.{layer}.{name}.weight") for name in (*ATTENTION_TENSORS, "attn_v")}
    if latent := tensors["attn_kv_a_mqa"]:
        return len(latent.data)
    if keys := tensors["attn_k"]:
        return len(keys.data) + len((tensors["attn_v"] or keys).data)
    if not tensors["attn_qkv"] or f"blk.{layer}.ssm_a" in file.tensors:
        return 0
    size = (largest(file, ".embedding_length") or 0) // max(1, heads)
    return kv_heads * sum(largest(file, f".attention.{part}_length") or size for part in ("key", "value"))


def recurrent_elements(file: ModelFile, layer: int) -> int:
    taps = next(
        filter(None, (file.tensors.get(f"blk.{layer}.{n}.weight") for n in ("ssm_conv1d", "shortconv.conv"))), None
    )
    if taps is None:
        return 0
    return (
        taps.weights
        - len(taps.data)
        + (largest(file, ".ssm.inner_size") or 0) * (largest(file, ".ssm.state_size") or 0)
    )


def footprint(file: ModelFile, cache_type: str = "f16") -> Footprint:
    if not file.has(".block_count"):
        return Footprint(weight_bytes_per_token(file), 0, 0)
    heads = file.per_layer(".attention.head_count", 0)
    kv_heads = file.per_layer(".attention.head_count_kv", max(heads))
    own_caches = range(file.layers - (largest(file, ".attention.shared_kv_layers") or 0))
    elements = sum(cached_elements(file, layer, heads[layer], kv_heads[layer]) for layer in own_caches)
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[cache_type.upper()]]
    recurrent = 4 * sum(recurrent_elements(file, layer) for layer in range(file.layers))
    return Footprint(weight_bytes_per_token(file), elements * block_bytes // block, recurrent)
