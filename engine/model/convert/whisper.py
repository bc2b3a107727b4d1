"""Whisper. Tensors take GGUF's names, with `enc.` before the encoder's and `cross_` for cross-attention."""

import re
from typing import Any

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.vocabulary import vocabulary_keys
from llmtop.engine.model.convert.writing import Conversion, float_tensor, float_values
from llmtop.engine.model.header import Tensor

PROJECTIONS = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "out_proj": "output"}
NAMES = {
    **{f"self_attn.{theirs}": f"attn_{ours}" for theirs, ours in PROJECTIONS.items()},
    **{f"encoder_attn.{theirs}": f"cross_{ours}" for theirs, ours in PROJECTIONS.items()},
    **{"self_attn_layer_norm": "attn_norm", "encoder_attn_layer_norm": "cross_norm", "final_layer_norm": "ffn_norm"},
    **{"fc1": "ffn_up", "fc2": "ffn_down", "conv1": "conv1", "conv2": "conv2", "layer_norm": "output_norm"},
    **{"embed_tokens": "token_embd", "embed_positions": "position_embd", "proj_out": "output"},
}
TENSOR = re.compile(r"(?:model\.)?(?:(encoder)\.|decoder\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
MULTILINGUAL_VOCABULARY = 51865  # The English-only models have one token fewer.


def flattened(tensor: Tensor) -> Tensor:
    """From [output][input][tap] to [output][tap × input], so that a convolution is a product with a few whole rows."""
    values = float_values(tensor)
    return float_tensor(tensor.name, values.swapaxes(1, 2).reshape(len(values), -1))


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the tensors GGUF's names, and flatten the convolutions."""
    result = {}
    for source, tensor in tensors.items():
        if not (match := TENSOR.fullmatch(source)):
            raise KeyError(source)
        is_encoder, layer, name, part = match.groups()
        prefix = "enc." if is_encoder else ""
        if layer:
            prefix += f"blk.{layer}."
        is_convolution = len(tensor.shape) == 3
        result[f"{prefix}{NAMES[name]}.{part}"] = flattened(tensor) if is_convolution else tensor
    return result


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    if config.get("activation_function", "gelu") != "gelu" or config.get("scale_embedding"):
        raise ValueError("its activation or its embedding scale is not Whisper's")
    tensors = renamed(checkpoint.tensors())
    metadata: dict[str, Any] = {
        ".block_count": config["decoder_layers"],
        ".context_length": config["max_target_positions"],
        ".embedding_length": config["d_model"],
        ".attention.head_count": config["decoder_attention_heads"],
        ".attention.layer_norm_epsilon": 1e-5,
        ".encoder.block_count": config["encoder_layers"],
        ".encoder.attention.head_count": config["encoder_attention_heads"],
        ".encoder.mel_bins": config["num_mel_bins"],
    }
    generation = config | checkpoint.optional_json("generation_config.json")
    for key in ("suppress_tokens", "begin_suppress_tokens"):
        if generation.get(key):
            metadata[f".{key}"] = generation[key]
    metadata[".multilingual"] = bool(generation.get("is_multilingual", config["vocab_size"] >= MULTILINGUAL_VOCABULARY))
    metadata |= vocabulary_keys(checkpoint, tensors["token_embd.weight"].shape[0])
    return Conversion("whisper", metadata | {"tokenizer.ggml.add_bos_token": False}, tensors)
