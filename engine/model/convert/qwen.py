"""Qwen 2, 2.5 and 3 without experts. GGUF keeps their tensors as they are, and calls the families by the same names."""

from typing import Any

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import plan_decoder
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion

DEFAULTS: dict[str, dict[str, Any]] = {"qwen2": {}, "qwen3": {"head_dim": 128}}


def plan(checkpoint: Checkpoint) -> Conversion:
    family = checkpoint.config["model_type"]
    config = DEFAULTS[family] | checkpoint.config
    conversion = plan_decoder(checkpoint, family, config, checkpoint.tensors())
    add_rope(conversion, checkpoint.folder, config, rope_settings(config))
    return conversion
