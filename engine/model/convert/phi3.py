"""Phi-3, and the Phi-4 models that share its architecture. Its fused matrices stay fused."""

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import plan_decoder
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def plan(checkpoint: Checkpoint) -> Conversion:
    config = DEFAULTS | checkpoint.config
    conversion = plan_decoder(checkpoint, "phi3", config, checkpoint.tensors())
    rope = rope_settings(config)
    if rope["rope_type"] in OLD_NAMES_OF_LONGROPE:
        rope["rope_type"] = "longrope"
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    add_rope(conversion, checkpoint.folder, config, rope)
    conversion.metadata[".attention.sliding_window"] = config.get("sliding_window") or 0
    return conversion
