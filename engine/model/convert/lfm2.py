"""LFM2 without experts. GGUF marks a layer of short convolutions by giving it no KV head."""

from typing import Any

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import kv_heads, plan_decoder
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion, float_tensor, float_values

DEFAULTS: dict[str, Any] = {"norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "max_position_embeddings": 128_000}


def attending_layers(config: dict[str, Any]) -> list[int]:
    if layer_types := config.get("layer_types"):
        return [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    listed = config.get("full_attn_idxs")
    return list(range(config["num_hidden_layers"]) if listed is None else listed)


def plan(checkpoint: Checkpoint) -> Conversion:
    config = DEFAULTS | checkpoint.config
    config["rms_norm_eps"] = config["norm_eps"]
    conversion = plan_decoder(checkpoint, "lfm2", config, checkpoint.tensors())
    add_rope(conversion, checkpoint.folder, config, rope_settings(config))
    attending = attending_layers(config)
    layers = range(config["num_hidden_layers"])
    conversion.metadata[".attention.head_count_kv"] = [kv_heads(config) if n in attending else 0 for n in layers]
    conversion.metadata[".shortconv.l_cache"] = config["conv_L_cache"]
    for name, tensor in conversion.tensors.items():
        if name.endswith("shortconv.conv.weight"):  # from [channel][1][tap] to [channel][tap], in float32
            conversion.tensors[name] = float_tensor(name, float_values(tensor).squeeze(1))
    return conversion
