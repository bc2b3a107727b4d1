"""Tells from their names which of the GGUF files in a repository or a folder are the model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from llmtop.engine.model.file import SHARD

DEFAULT_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")  # in order of preference
DRAFT_HEAD = r"(?:mtp|eagle3|dflash|dspark)-"  # the marks by which llama.cpp knows heads for speculative decoding


def is_model(name: str) -> bool:
    """Say whether this is a GGUF file other than a projector, an importance matrix or a draft head."""
    name = name.lower()
    if not name.endswith(".gguf") or re.search(r"mmproj|imatrix\.", name):
        return False
    return not is_draft_head(name)


def is_draft_head(name: str) -> bool:
    """Say whether the file's name begins with the mark of a draft head, which cannot run without its model."""
    return re.match(DRAFT_HEAD, PurePosixPath(name).name, re.IGNORECASE) is not None


def is_later_shard(name: str) -> bool:
    """Say whether this is a part of a split model other than the first."""
    shard = SHARD.fullmatch(name)
    return shard is not None and int(shard["number"]) != 1


def models_among(names: Iterable[str]) -> list[str]:
    """Return the files of language models, sorted."""
    models = sorted(filter(is_model, names))
    # A mark inside a name means a head if it lies beside a plain model. Alone, it is a model that includes its head.
    plain = [name for name in models if not re.search(f"[-_.]{DRAFT_HEAD}", PurePosixPath(name).name)]
    return plain or models


def matching(names: Iterable[str], quant: str | None) -> list[str]:
    """Return the files of language models whose names end in this quantization, or else hold it."""
    names = list(names)
    if not quant:
        return models_among(names)
    if quant in names and is_model(quant):
        return [quant]
    models = models_among(names)
    start = rf"(?:^|[-_./]){re.escape(quant)}"
    exact = [name for name in models if re.search(rf"{start}(?:-\d+-of-\d+)?(?:\.gguf)?$", name, re.IGNORECASE)]
    return exact or [name for name in models if re.search(rf"{start}[-./]", name, re.IGNORECASE)]


def choose(names: list[str], quant: str | None) -> list[str]:
    """Return all parts of the one model that is meant, or nothing if there is none."""
    wanted = [quant] if quant else [*DEFAULT_QUANTS, None]
    for each in wanted:
        if files := matching(names, each):
            return parts_of(files[0], names)
    return []


def parts_of(name: str, names: list[str]) -> list[str]:
    """List all shards of the model that the file `name` belongs to, in order."""
    shard = SHARD.fullmatch(name)
    if shard is None:
        return [name]
    return sorted(other for other in names if (part := SHARD.fullmatch(other)) and part["stem"] == shard["stem"])
