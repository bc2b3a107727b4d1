"""A model's sizes, from the header alone and for any architecture."""

import numpy as np

from engine.model.file import ModelFile
from engine.records.descriptions import ModelInfo


def largest(file: ModelFile, key: str) -> int | None:
    """Read a size that may be missing, or given for each layer. Of several, give the largest."""
    value = file.metadata.get(file.full_key(key))
    if isinstance(value, np.ndarray) and len(value) and value.dtype.kind in "iu":
        return int(value.max())
    return value if isinstance(value, int) and value > 0 else None


def describe_model(file: ModelFile) -> ModelInfo:
    """Describe a model for a recording's header. A size that the file does not give is None."""
    heads = largest(file, ".attention.head_count")
    return ModelInfo(
        name=file.name,
        path=str(file.path).encode(errors="replace").decode(),
        architecture=file.architecture,
        parameters=sum(tensor.weights for tensor in file.tensors.values()),
        weight_bytes=file.weight_bytes,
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
