"""Finds the models on this machine, where the common tools keep them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import platformdirs

from llmtop.engine.common.errors import InputError
from llmtop.engine.model import ollama
from llmtop.engine.model.app_settings import lm_studio_stores
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.file_names import is_draft_head, is_later_shard
from llmtop.engine.model.summary import describe_model

MAX_FILES = 200  # from each store
HUB_LAYOUT = "models--*/snapshots/*/**/"


class Found(NamedTuple):
    """A model that the picker can offer."""

    source: str  # what MODEL would be
    name: str
    size: int | None
    type: str
    store: str


def folders() -> list[tuple[str, Path, str]]:
    """List each store's name and folder, and the pattern of the subfolders that hold its files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    llama_cache = os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir(
        "llama.cpp", appauthor=False, opinion=False
    )
    return [
        ("here", Path(), ""),
        ("here", Path("models"), ""),
        ("Hugging Face", Path(HF_HUB_CACHE), HUB_LAYOUT),
        ("llama.cpp", Path(llama_cache), HUB_LAYOUT),
        ("llama.cpp", Path(llama_cache), ""),  # older versions keep all files in one folder
        *(("LM Studio", folder, "**/") for folder in lm_studio_stores()),
    ]


def described(path: Path, source: str, name: str, store: str) -> Iterator[Found]:
    """Yield the model in a file, or nothing if it is no language model, such as a projector or a cut download."""
    with suppress(InputError):
        model = describe_model(ModelFile(path))
        yield Found(source, name, model.weight_bytes, model.main_type, store)


def find_models() -> Iterator[Found]:
    """Yield each model once, even where two tools share a folder."""
    seen = set[Path]()
    for store, folder, below in folders():
        with suppress(OSError):
            for path in sorted(islice(folder.glob(f"{below}*.[gG][gG][uU][fF]"), MAX_FILES)):
                if path.absolute() in seen or is_later_shard(path.name) or is_draft_head(path.name):
                    continue
                seen.add(path.absolute())
                yield from described(path, str(path), path.name, store)
    for name, manifest, store_folder in islice(ollama.manifests(), MAX_FILES):
        with suppress(InputError):
            yield from described(ollama.blob_of(manifest, store_folder), f"ollama:{name}", name, "Ollama")
