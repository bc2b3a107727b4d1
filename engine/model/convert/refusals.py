"""What a converted file could not express is refused, where possible from the config and so before a download."""

from pathlib import Path
from typing import Any

from llmtop.engine.common.errors import InputError

ATTENTION_LAYERS = {"attention", "full_attention"}
# What `transformers` assumes where a config is silent.
QWEN_WINDOW = 4096
QWEN_FULL_LAYERS = 28
GRANITE_EXPERTS = 8


def refuse(folder: Path, what: str) -> InputError:
    remedy = "Find a GGUF of the model, or try llama.cpp's convert_hf_to_gguf.py."
    return InputError(f"{folder} has {what}, which llmtop does not convert. {remedy}")


def has_windowed_qwen_layers(config: dict[str, Any]) -> bool:
    if not config.get("use_sliding_window") or not config.get("sliding_window", QWEN_WINDOW):
        return False
    if layer_types := config.get("layer_types"):
        return "sliding_attention" in layer_types
    return bool(config.get("max_window_layers", QWEN_FULL_LAYERS) < config["num_hidden_layers"])


def unsupported_feature(config: dict[str, Any]) -> str | None:
    """Name the first thing in a config that llmtop cannot convert, if there is one."""
    family = config["model_type"]
    if config.get("quantization_config"):
        return "quantized weights"
    if family == "granitemoehybrid":
        if not set(config.get("layer_types") or ["mamba"]) <= ATTENTION_LAYERS:
            return "Mamba layers"
        if config.get("num_local_experts", GRANITE_EXPERTS):
            return "experts"
    if family in ("qwen2", "qwen3") and has_windowed_qwen_layers(config):
        return "Qwen layers with a sliding window"
    if config.get("conv_bias"):
        return "biases on its convolutions"
    if config.get("use_bidirectional_attention"):
        return "bidirectional attention"
    return None


def check_config(folder: Path, config: dict[str, Any]) -> None:
    try:
        feature = unsupported_feature(config)
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} has an inconsistent config.json ({error!r}). Download it again.") from None
    if feature:
        raise refuse(folder, feature)
