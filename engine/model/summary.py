"""A model's sizes, from the header alone and for any architecture."""

import numpy as np
from gguf import LlamaFileType

from llmtop.engine.model.file import ModelFile
from llmtop.engine.records.descriptions import ModelInfo

QUANTIZATIONS = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}  # MOSTLY_Q4_K_M gives Q4_K_M
FLOAT_TYPES = ("F32", "F16", "BF16")


def largest(file: ModelFile, key: str) -> int | None:
    """Read a size that may be missing, or given for each layer. Of several, give the largest."""
    value = file.metadata.get(file.full_key(key))
    if isinstance(value, np.ndarray) and len(value) and value.dtype.kind in "iu":
        return int(value.max())
    return value if isinstance(value, int) and value > 0 else None


def quantization(file: ModelFile) -> str:
    """Give the name of the recipe that made the file, or "" if it tells none.

    The tensors cannot tell it: most bytes of a small Q4_K_M model are Q8_0 or Q5_0, because its rows fit no Q4_K block.
    """
    number = file.metadata.get("general.file_type")
    name = QUANTIZATIONS.get(number, "") if isinstance(number, int) else ""
    types = list(file.bytes_by_type())
    # A script that quantizes or dequantizes the tensors may copy the key as it was.
    is_stale = types[:1] != [name] and (name in FLOAT_TYPES or set(types) <= set(FLOAT_TYPES))
    return "" if is_stale else name


def describe_model(file: ModelFile) -> ModelInfo:
    """Describe a model for a recording's header. A size that the file does not give is None."""
    heads = largest(file, ".attention.head_count")
    return ModelInfo(
        name=file.name,
        path=str(file.path).encode(errors="replace").decode(),
        architecture=file.architecture,
        parameters=sum(tensor.weights for tensor in file.tensors.values()),
        weight_bytes=file.weight_bytes,
        quantization=quantization(file),
        types=file.bytes_by_type(),
        layers=file.layers if file.has(".block_count") else None,
        width=largest(file, ".embedding_length"),
        heads=heads,
        kv_heads=largest(file, ".attention.head_count_kv") or heads,
        experts=largest(file, ".expert_count"),
        experts_used=largest(file, ".expert_used_count"),
        vocabulary=file.vocabulary_size if "token_embd.weight" in file.tensors else None,
        trained_context=largest(file, ".context_length"),
    )
