"""Granite, and the models of Granite 4's hybrid architecture that have neither Mamba layers nor experts."""

from llmtop.engine.model.convert.checkpoint import Checkpoint
from llmtop.engine.model.convert.decoder import interleave_heads, plan_decoder
from llmtop.engine.model.convert.rope import add_rope, rope_settings
from llmtop.engine.model.convert.writing import Conversion
from llmtop.engine.model.header import Tensor

SCALES = {
    ".embedding_scale": "embedding_multiplier",
    ".attention.scale": "attention_multiplier",
    ".residual_scale": "residual_multiplier",
    ".logit_scale": "logits_scaling",
}


def with_plain_mlps(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Respell the hybrid's "shared MLP" as Llama's MLP. Its input matrix is the gate's rows, then the up matrix's."""
    result = {}
    for name, tensor in tensors.items():
        if not name.endswith("shared_mlp.input_linear.weight"):
            result[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = tensor
            continue
        hidden = tensor.shape[0] // 2
        for part, rows in (("gate_proj", tensor.data[:hidden]), ("up_proj", tensor.data[hidden:])):
            part_name = name.replace("shared_mlp.input_linear", f"mlp.{part}")
            result[part_name] = Tensor(part_name, (hidden, tensor.shape[1]), tensor.type, rows)
    return result


def plan(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    conversion = plan_decoder(checkpoint, "granite", config, with_plain_mlps(checkpoint.tensors()))
    interleave_heads(conversion, config)
    add_rope(conversion, checkpoint.folder, config, rope_settings(config))
    conversion.metadata |= {key: float(config.get(source, 1)) for key, source in SCALES.items()}
    if config["model_type"] == "granitemoehybrid" and config.get("position_embedding_type") != "rope":
        conversion.metadata[".rope.scaling.finetuned"] = False  # GGUF's way to say that Granite has no rope
    return conversion
