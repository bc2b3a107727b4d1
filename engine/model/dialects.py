"""Ollama's converter spells some things its own way, and leaves out constants that its engine knows."""

from dataclasses import replace
from typing import Any

from engine.model.header import Tensor

Contents = tuple[dict[str, Any], dict[str, Tensor]]
GPT_OSS_TENSORS = {"attn_out.": "attn_output.", "ffn_norm.": "post_attention_norm."}
SCALED_GEMMA_CONTEXT = 131072


def gpt_oss(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    metadata = {key.replace("gptoss.", "gpt-oss.", 1): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in GPT_OSS_TENSORS.items():
            name = name.replace(old, new)
        if name.endswith("attn_sinks"):
            name += ".weight"
        renamed[name] = replace(tensor, name=name)
    return {"gpt-oss.rope.scaling.type": "yarn"} | metadata, renamed


def gemma3(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    marks = ("gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base", "tokenizer.ggml.add_padding_token")
    if not any(key in metadata for key in marks):
        return metadata, tensors
    context = metadata.get("gemma3.context_length")
    defaults = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": metadata.get("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": metadata.get("gemma3.rope.local.freq_base", 1e4),
        "gemma3.rope.scaling.factor": 8.0 if isinstance(context, int) and context >= SCALED_GEMMA_CONTEXT else 1.0,
    }
    return defaults | metadata, tensors


DIALECTS = {"gptoss": gpt_oss, "gemma3": gemma3}


def normalized(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    dialect = DIALECTS.get(str(metadata.get("general.architecture")))
    return dialect(metadata, tensors) if dialect else (metadata, tensors)
