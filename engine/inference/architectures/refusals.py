"""What the numpy engine would compute wrongly, it refuses."""

import numpy as np

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.file import ModelFile

# Keys that change the arithmetic, with the values at which they do not. A family that implements one has read it.
NEUTRAL: dict[str, tuple[object, ...]] = {
    ".attn_logit_softcapping": (0,),
    ".final_logit_softcapping": (0,),
    ".router_logit_softcapping": (0,),
    ".attention.max_alibi_bias": (0,),
    ".attention.clamp_kqv": (0,),
    ".attention.scale": (0,),
    ".attention.temperature_scale": (0,),
    ".attention.shared_kv_layers": (0,),
    ".attention.kv_lora_rank": (0,),
    ".swiglu_clamp_exp": (0,),
    ".swiglu_clamp_shexp": (0,),
    ".rope.scaling.alpha": (0,),
    ".use_parallel_residual": (0,),
    ".logit_scale": (0, 1),
    ".residual_scale": (0, 1),
    ".embedding_scale": (0, 1),
    ".expert_weights_scale": (0, 1),
    ".expert_group_count": (0, 1),
    ".expert_gating_func": (0, 1),
    ".rope.scaling.yarn_attn_factor": (1,),
    ".expert_weights_norm": (1,),
    ".attention.value_scale": (1,),
    ".rope.scaling.yarn_ext_factor": (-1, 1),
    ".hidden_activation": ("silu", "swiglu"),
    "prism.hadamard.version": (),
}


def unsupported(file: ModelFile, what: str) -> InputError:
    """Build the refusal of a file, with a remedy that can work for it."""
    remedy = "Try --engine llama.cpp."
    if file.upstream_refuses:
        remedy = "llama.cpp cannot load this file of Ollama's either. Get a GGUF of the model from Hugging Face."
    return InputError(f"{file.path} has {what}, which the numpy engine does not support. {remedy}")


def check_nothing_left_out(file: ModelFile, used_tensors: set[str]) -> None:
    """Refuse a file with a tensor that the pass did not use, or an unread key that changes the arithmetic."""
    for key, neutral in NEUTRAL.items():
        name = file.full_key(key)
        if name not in file.metadata or name in file.keys_read:
            continue
        value = file.metadata[name]
        values = value.tolist() if isinstance(value, np.ndarray) else [value]
        if any(each not in neutral for each in values):
            raise unsupported(file, f"the key {name}")
    if unused := sorted(file.running_tensors().keys() - used_tensors):
        raise unsupported(file, f"the tensor {unused[0]}")
