"""What the numpy engine would compute wrongly, it refuses."""

import numpy as np

from engine.errors import InputError
from engine.model.file import ModelFile

# Keys that change the arithmetic, with the values at which they do not. A family that implements one has read it.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys((".attn_logit_softcapping", ".final_logit_softcapping", ".router_logit_softcapping"), (0,)),
    **dict.fromkeys((".attention.max_alibi_bias", ".attention.clamp_kqv", ".attention.scale"), (0,)),
    **dict.fromkeys((".attention.temperature_scale", ".attention.shared_kv_layers", ".attention.kv_lora_rank"), (0,)),
    **dict.fromkeys(
        (".swiglu_clamp_exp", ".swiglu_clamp_shexp", ".rope.scaling.alpha", ".use_parallel_residual"), (0,)
    ),
    **dict.fromkeys((".logit_scale", ".residual_scale", ".embedding_scale", ".expert_weights_scale"), (0, 1)),
    **dict.fromkeys((".expert_group_count", ".expert_gating_func"), (0, 1)),
    **dict.fromkeys((".rope.scaling.yarn_attn_factor", ".expert_weights_norm", ".attention.value_scale"), (1,)),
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
    for key, neutral in NEUTRAL.items():
        name = file.full_key(key)
        if name in file.metadata and name not in file.keys_read:
            value = file.metadata[name]
            if not all(each in neutral for each in (value.tolist() if isinstance(value, np.ndarray) else [value])):
                raise unsupported(file, f"the key {name}")
    if unused := sorted(file.running_tensors().keys() - used_tensors):
        raise unsupported(file, f"the tensor {unused[0]}")
