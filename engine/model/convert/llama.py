"""The Llama family: Llama, Mistral, SmolLM, TinyLlama."""

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import interleave_heads, plan_decoder
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    conversion = plan_decoder(checkpoint, "llama", config, checkpoint.tensors())
    interleave_heads(conversion, config)
    add_rope(conversion, checkpoint.folder, config, rope_settings(config))
    return conversion
