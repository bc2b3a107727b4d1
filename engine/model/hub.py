"""Models from Hugging Face, through its own client and cache. What is cached needs no network."""

import io
import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.model.convert import converter_for
from engine.model.file import SHARD, shards_of
from engine.progress import Progress

logger = logging.getLogger(__name__)

PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0")
CHECKPOINT_FILES = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|model\.safetensors\.index)\.json|chat_template\.jinja|model[^/]*\.safetensors"
)


def matching(names: Iterable[str], quant: str | None) -> list[str]:
    """The GGUF files of language models whose names end in this quantization, or else hold it."""
    names = sorted(
        name for name in names if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix\\.", name.lower())
    )
    if not quant:
        return names
    start = rf"(?:^|[-_./]){re.escape(quant)}"
    exact = [name for name in names if re.search(rf"{start}(?:-\d+-of-\d+)?(?:\.gguf)?$", name, re.IGNORECASE)]
    return exact or [name for name in names if re.search(rf"{start}[-./]", name, re.IGNORECASE)]


def choose(names: list[str], quant: str | None) -> list[str]:
    """All parts of one GGUF model."""
    options = (
        [matching(names, quant)] if quant else [*(matching(names, each) for each in PREFERRED), matching(names, None)]
    )
    first = next((files[0] for files in options if files), None)
    if first is None or not (part := SHARD.fullmatch(first)):
        return [first] if first else []
    return [name for name in names if (other := SHARD.fullmatch(name)) and other["stem"] == part["stem"]]


def is_whole_checkpoint(folder: Path) -> bool:
    parts = {"model.safetensors"}
    with suppress(OSError, ValueError, KeyError):
        parts = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
    return all((folder / name).is_file() for name in (*parts, "config.json", "tokenizer.json"))


def cached(repository: str, quant: str | None) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    with suppress(OSError, InputError):
        folder = root / "snapshots" / (root / "refs/main").read_text().strip()
        if names := choose(
            [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()], quant
        ):
            return shards_of(folder / names[0])[0]
        if is_whole_checkpoint(folder):
            return folder
    return None


def download(repository: str, quant: str | None, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            progress(f"Downloading {name}", int(self.n), int(self.total or 0))

    listed = list_repo_files(repository)
    names = choose(listed, quant)
    if not names and (others := matching(listed, None)):
        raise InputError(f"{repository} has no {quant} file. Choose from: {', '.join(others[:12])}.")
    if not names:  # weights last: once they are there, so is the rest
        names = sorted(
            filter(CHECKPOINT_FILES.fullmatch, listed),
            key=lambda name: (name.endswith("tensors"), name != "config.json"),
        )
        if "config.json" not in names or not names[-1].endswith(".safetensors"):
            raise InputError(f"{repository} holds no GGUF file and no safetensors model. Give another repository.")
    paths = []
    for name in names:
        logger.info("Downloading %s from %s", name, repository)
        paths.append(Path(hf_hub_download(repository, name, tqdm_class=Reporter)))
        if name == "config.json":
            converter_for(paths[0].parent, quant)  # refuses before the weights are fetched
    return paths[0].parent if names[0] == "config.json" else paths[0]


def fetch(repository: str, quant: str | None, progress: Progress) -> Path:
    """A GGUF file, or the folder of a checkpoint."""
    if path := cached(repository, quant):
        logger.info("Found %s in the Hugging Face cache", repository)
        return path
    from huggingface_hub import errors

    progress(f"Asking Hugging Face for {repository}", 0, 0)
    try:
        return download(repository, quant, progress)
    except InputError:
        raise
    except errors.GatedRepoError:
        problem = f"is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "is no file here and no public Hugging Face repository. Check the name, or run `hf auth login`"
    except Exception as error:  # the client lets the errors of its HTTP library through
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:160].rstrip(".")
        problem = f"is no file here, and cannot be downloaded: {cause}. Check the name, the network and the free space"
    raise InputError(f"{repository} {problem}.")
