"""GGUF files that hold something other than a model that generates text."""

from pathlib import Path
from typing import Any

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.header import Tensor

ENCODERS = ("bert", "t5encoder", "gemma-embedding", "llama-embed")
POOLING_TYPES = ("1", "2", "3", "4")  # mean, first token, last token and rank, in llama_pooling_type


def check_is_language_model(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Refuse a file that cannot generate text, and say what it is."""
    # The values are compared as text, because a damaged file can hold any type under these keys.
    kind = str(metadata.get("general.type", ""))
    family = str(metadata.get("general.architecture", ""))
    pools = str(metadata.get(f"{family}.pooling_type", "")) in POOLING_TYPES
    is_bidirectional = str(metadata.get(f"{family}.attention.causal", "")) == "False"
    if kind == "adapter" or any(name.endswith(".lora_a") for name in tensors):
        verdict = "a LoRA adapter. Give the base model, or merge the two with llama-export-lora"
    elif kind == "imatrix" or "imatrix.chunk_count" in metadata:
        verdict = "an importance matrix for llama-quantize. Give the model itself"
    elif family == "clip" or kind in ("mmproj", "clip-vision", "projector"):
        verdict = "a vision or audio projector (clip). Give the language model that comes with it"
    elif family == "controlvector":
        verdict = "a control vector. Give the model itself"
    elif any(name in family for name in ENCODERS) or pools or is_bidirectional:
        verdict = "an embedding or ranking model, which decodes no text. Give one that generates"
    else:
        return
    raise InputError(f"{path} is {verdict}.")
