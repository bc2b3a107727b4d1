"""What the conversions of all dense decoders share: their sizes, their tensors' names and their vocabulary."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.refusals import refuse
from llmtop.engine.model.convert.vocabulary import vocabulary_keys
from llmtop.engine.model.convert.writing import Conversion
from llmtop.engine.model.file import MAX_LAYERS
from llmtop.engine.model.header import Tensor

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def kv_heads(config: dict[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def renamed(folder: Path, architecture: str, layers: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the tensors GGUF's names."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], min(layers, MAX_LAYERS))
    result = {}
    for source, tensor in tensors.items():
        if source.endswith("rotary_emb.inv_freq"):  # older checkpoints store what follows from the config
            continue
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise refuse(folder, f"the unknown tensor {source!r}")
        result[name] = tensor
    return result


def plan_decoder(
    checkpoint: Checkpoint, architecture: str, config: dict[str, Any], tensors: dict[str, Tensor]
) -> Conversion:
    """Plan all but rope and a family's own keys. `config` has the family's defaults filled in."""
    if config.get("hidden_act", "silu") != "silu":
        raise refuse(checkpoint.folder, f"the activation {config['hidden_act']!r}")
    tensors = renamed(checkpoint.folder, architecture, config["num_hidden_layers"], tensors)
    if config.get("tie_word_embeddings") is False and "output.weight" not in tensors:
        raise refuse(checkpoint.folder, "no language-model head")
    metadata = {
        ".block_count": config["num_hidden_layers"],
        ".context_length": config.get("max_position_embeddings", 2048),
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": tensors["blk.0.ffn_down.weight"].shape[1],  # LFM2's config gives it before rounding
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": kv_heads(config),
        ".attention.key_length": head_size(config),
        ".attention.value_length": head_size(config),
        ".attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
    }
    metadata |= vocabulary_keys(checkpoint, tensors["token_embd.weight"].shape[0])
    return Conversion(architecture, metadata, tensors)


def interleave_heads(conversion: Conversion, config: dict[str, Any]) -> None:
    """Hugging Face rotates the two halves of a head against each other. GGUF's llama and granite rotate neighbours."""
    heads = {"attn_q": config["num_attention_heads"], "attn_k": kv_heads(config)}
    for name, tensor in conversion.tensors.items():
        if count := heads.get(name.split(".")[-2]):
            rows = np.arange(tensor.shape[0]).reshape(count, 2, -1)  # [head][half][pair]
            conversion.row_orders[name] = rows.swapaxes(1, 2).ravel()
