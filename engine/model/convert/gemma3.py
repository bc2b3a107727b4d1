"""Gemma 3. Of a model that also sees images, only the language model is converted."""

from pathlib import Path
from typing import Any

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import head_size, plan_decoder
from llmtop.engine.model.convert.refusals import refuse
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion, float_tensor, float_values
from llmtop.engine.model.header import Tensor

# The configs of the larger models list only what differs from these defaults of `transformers`.
DEFAULTS = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "hidden_activation": "gelu_pytorch_tanh",
}
VISION_PARTS = ("vision_tower.", "multi_modal_projector.")
LAYERS_OF_27B = 62


def language_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave the vision tensors out, and name the others as a text-only model does."""
    return {
        name.replace("language_model.", ""): tensor
        for name, tensor in tensors.items()
        if not name.removeprefix("model.").startswith(VISION_PARTS)
    }


def window_period(folder: Path, config: dict[str, Any]) -> int:
    """Return n, where every nth layer sees the whole context and the others a window."""
    if not config.get("layer_types"):
        return int(config["sliding_window_pattern"])
    is_full = [kind == "full_attention" for kind in config["layer_types"]]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    if is_full != [(layer + 1) % period == 0 for layer in range(len(is_full))]:
        raise refuse(folder, "sliding windows in an irregular pattern")
    return period


def check_supported(folder: Path, config: dict[str, Any]) -> None:
    """Refuse a config whose settings GGUF has no keys for."""
    if config["hidden_activation"] != DEFAULTS["hidden_activation"]:
        raise refuse(folder, f"the activation {config['hidden_activation']!r}")
    if config.get("attn_logit_softcapping"):
        raise refuse(folder, "a cap on attention scores")
    # No key of GGUF holds the attention scale. Engines take it from the sizes, and know 27B by its depth.
    is_27b = config["num_hidden_layers"] == LAYERS_OF_27B
    assumed = config["hidden_size"] // config["num_attention_heads"] if is_27b else head_size(config)
    if config["query_pre_attn_scalar"] != assumed:
        raise refuse(folder, "an attention scale of its own (query_pre_attn_scalar)")


def add_ropes(conversion: Conversion, folder: Path, config: dict[str, Any]) -> None:
    """Add the rope of the layers that see everything, and that of the windowed layers."""
    by_layer_type = config.get("rope_parameters") or {}
    full = rope_settings(config | {"rope_parameters": by_layer_type.get("full_attention")})
    add_rope(conversion, folder, config, full)
    windowed = by_layer_type.get("sliding_attention") or {}
    if windowed.get("rope_type", "default") != "default":
        raise refuse(folder, "rope scaling in its windowed layers")
    conversion.metadata[".rope.freq_base_swa"] = float(windowed.get("rope_theta", config["rope_local_base_freq"]))


def plan(checkpoint: Checkpoint) -> Conversion:
    config = DEFAULTS | checkpoint.config.get("text_config", checkpoint.config)
    config.pop("hidden_act", None)  # Gemma reads hidden_activation in its place
    check_supported(checkpoint.folder, config)
    conversion = plan_decoder(checkpoint, "gemma3", config, language_tensors(checkpoint.tensors()))
    add_ropes(conversion, checkpoint.folder, config)
    conversion.metadata[".attention.sliding_window"] = config["sliding_window"]
    conversion.metadata[".attention.sliding_window_pattern"] = window_period(checkpoint.folder, config)
    # `transformers` leaves the cap unused in a model that also sees images.
    if cap := checkpoint.config.get("final_logit_softcapping"):
        conversion.metadata[".final_logit_softcapping"] = float(cap)
    for name, tensor in conversion.tensors.items():
        if name.endswith("norm.weight"):  # Gemma multiplies by 1 + weight, and GGUF stores the sum
            conversion.tensors[name] = float_tensor(name, float_values(tensor) + 1)
    return conversion
