"""The Llama family: Llama, Mistral, SmolLM, TinyLlama."""

from engine.model.convert.checkpoint import Checkpoint
from engine.model.convert.decoder import interleave_heads, plan_decoder
from engine.model.convert.rope import add_rope, rope_settings
from engine.model.convert.writing import Conversion


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    conversion = plan_decoder(checkpoint, "llama", config, checkpoint.tensors())
    interleave_heads(conversion, config)
    add_rope(conversion, checkpoint.folder, config, rope_settings(config))
    return conversion
