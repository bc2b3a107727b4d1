"""The Llama family: Llama, Mistral, SmolLM, TinyLlama."""

from typing import Any

import gguf
import numpy as np

from engine.errors import InputError
from engine.model.convert.checkpoint import Checkpoint
from engine.model.convert.vocabulary import vocabulary_keys
from engine.model.convert.writing import Conversion, float_tensor
from engine.model.file import MAX_LAYERS

YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale_all_dim": None, "truncate": True}


def refuse(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(f"{checkpoint.folder} has {what}. Convert it with llama.cpp's convert_hf_to_gguf.py.")


def interleaved_order(heads: int, size: int) -> np.ndarray:
    """Hugging Face rotates the two halves of a head against each other; GGUF's llama rotates neighbours."""
    return np.arange(heads * size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def llama3_divisors(rope: dict[str, Any], base: float, size: int) -> np.ndarray:
    turns = rope["original_max_position_embeddings"] * base ** -(np.arange(0, size, 2) / size) / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))


def add_rope(conversion: Conversion, checkpoint: Checkpoint, size: int) -> None:
    config = checkpoint.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta", 10000))
    kind = rope.get("rope_type") or rope.get("type")
    conversion.metadata |= {".rope.freq_base": base, ".rope.dimension_count": size}
    if kind == "llama3":
        conversion.tensors["rope_freqs.weight"] = float_tensor("rope_freqs.weight", llama3_divisors(rope, base, size))
    elif kind == "linear" or (
        kind == "yarn" and all(rope.get(key, usual) == usual for key, usual in YARN_DEFAULTS.items())
    ):
        original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        scaling = {"type": kind, "factor": float(rope["factor"]), "original_context_length": original}
        conversion.metadata |= {f".rope.scaling.{key}": value for key, value in scaling.items()}
    elif kind not in (None, "default"):
        raise refuse(checkpoint, f"the rope scaling '{kind}'")


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    if config.get("hidden_act", "silu") != "silu":
        raise refuse(checkpoint, f"the activation '{config['hidden_act']}'")
    heads = {
        "attn_q": config["num_attention_heads"],
        "attn_k": config.get("num_key_value_heads") or config["num_attention_heads"],
    }
    size = config.get("head_dim") or config["hidden_size"] // heads["attn_q"]
    metadata = {
        ".block_count": config["num_hidden_layers"],
        ".context_length": config.get("max_position_embeddings", 2048),
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": heads["attn_q"],
        ".attention.head_count_kv": heads["attn_k"],
        ".attention.key_length": size,
        ".attention.value_length": size,
        ".attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
    }
    conversion = Conversion("llama", metadata, {})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, min(config["num_hidden_layers"], MAX_LAYERS))
    for source, tensor in checkpoint.tensors().items():
        if source.endswith("rotary_emb.inv_freq"):
            continue
        if (name := names.get_name(source, try_suffixes=(".weight", ".bias"))) is None:
            raise refuse(checkpoint, f"the unknown tensor {source}")
        conversion.tensors[name] = tensor
        if count := heads.get(name.split(".")[-2]):
            conversion.row_orders[name] = interleaved_order(count, tensor.shape[0] // count)
    metadata |= vocabulary_keys(checkpoint, conversion.tensors["token_embd.weight"].shape[0])
    add_rope(conversion, checkpoint, size)
    return conversion
