"""From a config's rope settings to GGUF's keys and tensors."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from llmtop.engine.model.convert.decoder import head_size
from llmtop.engine.model.convert.refusals import refuse
from llmtop.engine.model.convert.writing import Conversion, float_tensor

# The scalings that both engines apply to each architecture as `transformers` does.
SCALINGS = {
    "gemma3": ("linear",),
    "granite": ("linear", "yarn", "llama3"),
    "lfm2": ("linear", "yarn"),
    "llama": ("linear", "yarn", "llama3"),
    "phi3": ("longrope",),
    "qwen2": ("linear", "yarn"),
    "qwen3": ("linear", "yarn"),
}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale_all_dim": None, "truncate": True}


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Gather the settings that `transformers` 5 keeps in `rope_parameters`, and version 4 in several places."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "rope_type": given.get("type") or "default",
        "rope_theta": config.get("rope_theta") or 10000,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        "original_max_position_embeddings": config.get("max_position_embeddings", 2048),
    }
    return defaults | {key: value for key, value in given.items() if value is not None}


def llama3_divisors(rope: dict[str, Any], size: int) -> np.ndarray:
    """Give a divisor for each frequency. Llama 3 keeps the high ones, slows the low ones, and blends between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))


def add_longrope(conversion: Conversion, rope: dict[str, Any]) -> None:
    """Add a divisor for each frequency in short contexts, another in long ones, and the magnitude for both."""
    original = rope["original_max_position_embeddings"]
    stretch = rope.get("factor") or conversion.metadata[".context_length"] / original
    magnitude = math.sqrt(1 + math.log(max(1, stretch)) / math.log(original))
    conversion.metadata[".rope.scaling.original_context_length"] = original
    conversion.metadata[".rope.scaling.attn_factor"] = float(rope.get("attention_factor", magnitude))
    for length in ("short", "long"):
        name = f"rope_factors_{length}.weight"
        conversion.tensors[name] = float_tensor(name, np.array(rope[f"{length}_factor"]))


def check_supported(folder: Path, architecture: str, rope: dict[str, Any]) -> None:
    kind = rope["rope_type"]
    if kind != "default" and kind not in SCALINGS[architecture]:
        raise refuse(folder, f"the rope scaling {kind!r}")
    if rope["partial_rotary_factor"] != 1 and architecture != "phi3":
        raise refuse(folder, "rope on only a part of each head")
    for key, usual in YARN_DEFAULTS.items():
        if kind == "yarn" and rope.get(key, usual) != usual:
            raise refuse(folder, f"YaRN with its own {key}")


def add_rope(conversion: Conversion, folder: Path, config: dict[str, Any], rope: dict[str, Any]) -> None:
    """Add the keys and tensors of the rope that `rope_settings` found."""
    check_supported(folder, conversion.architecture, rope)
    size = int(head_size(config) * rope["partial_rotary_factor"])
    conversion.metadata[".rope.freq_base"] = float(rope["rope_theta"])
    conversion.metadata[".rope.dimension_count"] = size
    match rope["rope_type"]:
        case "llama3":
            conversion.tensors["rope_freqs.weight"] = float_tensor("rope_freqs.weight", llama3_divisors(rope, size))
        case "longrope":
            add_longrope(conversion, rope)
        case "linear" | "yarn":
            conversion.metadata |= {
                ".rope.scaling.type": rope["rope_type"],
                ".rope.scaling.factor": float(rope["factor"]),
                ".rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            }
