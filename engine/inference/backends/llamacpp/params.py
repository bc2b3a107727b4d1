"""The two structs that llama.cpp takes by value, `llama_model_params` and `llama_context_params`.

Their layout changes between versions, and nothing in the library describes it. A struct of the wrong layout sets other
options than those that were meant, or crashes. So the defaults are read first, and must lie where they are expected.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

# Defaults that seldom change. They are spread over each struct, so that a field that is added or removed moves some.
MODEL_DEFAULTS = {
    "n_gpu_layers": -1,
    "split_mode": 1,
    "main_gpu": 0,
    "vocab_only": False,
    "check_tensors": False,
    "use_extra_bufts": True,
}
CONTEXT_DEFAULTS = {
    "n_ctx": 512,
    "n_batch": 2048,
    "n_ubatch": 512,
    "n_threads": 4,
    "n_threads_batch": 4,
    "flash_attn_type": -1,
    "rope_freq_base": 0.0,
    "yarn_ext_factor": -1.0,
    "type_k": 1,
    "type_v": 1,
    "embeddings": False,
    "offload_kqv": True,
    "op_offload": True,
    "swa_full": True,
}
SPARE_WORDS = 64


def with_spare_room(struct: Any) -> Any:
    """Lengthen a struct, for a newer library that has more fields at its end.

    That library's defaults then overrun nothing, and go back to it unchanged. The struct is the last argument wherever
    it is passed, so its length moves no other.
    """
    fields = [*struct._fields_, ("spare", ctypes.c_uint64 * SPARE_WORDS)]
    return type(struct.__name__, (ctypes.Structure,), {"_fields_": fields})


def find_mismatch(params: ctypes.Structure, defaults: Mapping[str, float]) -> str | None:
    """Describe the first field that does not hold its default."""
    for name, expected in defaults.items():
        found = getattr(params, name)
        if found != expected:
            return f"{type(params).__name__}.{name} reads {found} where {expected} is expected"
    return None
