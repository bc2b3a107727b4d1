"""From what the user typed as MODEL to a GGUF file on this machine.

The converter and the stores are slow to import, and the path of a GGUF file needs none of them.
"""

import logging
import re
from pathlib import Path

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.file_names import is_later_shard, matching

logger = logging.getLogger(__name__)

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
MAX_NAMES_SHOWN = 4
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")  # These mark `folder/name` as a path, and no repository.
REPOSITORY = re.compile(r"(?:(?:https://)?(?:hf\.co|huggingface\.co)/|hf:)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


def converted(folder: Path, name: str, quant: str | None, progress: Progress, only: Path | None = None) -> Path:
    from llmtop.engine.model import convert

    return convert.converted(folder, name, quant, progress, only=only)


def local_model(path: Path, quant: str | None, progress: Progress, name: str = "") -> Path:
    """Return the GGUF file for a file or folder on this machine, converting safetensors first."""
    if path.suffix.lower() == ".safetensors" and not path.is_dir():
        return converted(path.parent, name or path.absolute().parent.name, quant, progress, only=path)
    if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
        return converted(path, name or path.resolve().name, quant, progress)
    if not path.is_dir():
        if quant:
            raise InputError(f"Only safetensors models can be converted to {quant}. For {path}, use llama-quantize.")
        return path
    files = matching([file.name for file in path.iterdir()], quant)
    models = [name for name in files if not is_later_shard(name)]
    if len(models) == 1:
        return path / models[0]
    found = "no GGUF file, nor safetensors with a config.json"
    if models:
        found = f"several models ({', '.join(models[:MAX_NAMES_SHOWN])})"
    raise InputError(f"The folder {path} holds {found}. Give the path of one model.")


def resolve(model: str, progress: Progress) -> Path:
    """Return the GGUF file that MODEL stands for, after downloading or converting it if that is needed."""
    path = locate(model, progress)
    logger.info("The model %s is the file %s", model, path.absolute())
    return path


def split_quant(model: str) -> tuple[str, str | None]:
    """Split `NAME:Q8_0` into the name and the quantization, which is None if none is given."""
    if match := re.fullmatch(r"(.+):([\w.-]+)", model):
        return match[1], match[2]
    return model, None


def locate(model: str, progress: Progress) -> Path:
    return on_this_machine(model, progress) or hub_model(*repository_of(model), progress)


def on_this_machine(model: str, progress: Progress) -> Path | None:
    """Try MODEL as a path, as a name in Ollama's store, and as a path with a quantization."""
    where, quant = split_quant(DEMO if model == "demo" else model)
    try:
        path = Path(model).expanduser()
        is_folder_named_demo = model == "demo" and path.is_dir()
        if path.exists() and not is_folder_named_demo:
            return local_model(path, None, progress)
        if model.startswith("ollama:"):
            from llmtop.engine.model import ollama

            return ollama.find_blob(model.removeprefix("ollama:"))
        path = Path(where).expanduser()
        return local_model(path, quant, progress) if path.exists() else None
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot open {model}: {getattr(error, 'strerror', error)}. Check the path.") from None


def repository_of(model: str) -> tuple[str, str | None]:
    """Read MODEL as a Hugging Face repository and a quantization."""
    where, quant = split_quant(DEMO if model == "demo" else model)
    repository = REPOSITORY.fullmatch(where)
    if is_link(model):
        raise InputError("Only `llmtop info` reads a link. Download the file, or give its repository as OWNER/NAME.")
    if not repository or where.lower().endswith(FILE_SUFFIXES):
        raise InputError(f"There is no file {model}. Check the path, or try `llmtop demo`.")
    return repository[1], quant


def is_link(model: str) -> bool:
    return model.lower().startswith(("http://", "https://")) and not REPOSITORY.fullmatch(split_quant(model)[0])


def open_headers(model: str, progress: Progress, *, wants_all: bool) -> list[ModelFile]:
    """Open MODEL without downloading a GGUF file. With `wants_all`, a repository gives each of its quantizations."""
    if not is_link(model) and (path := on_this_machine(model, progress)):
        return [ModelFile(path)]
    from llmtop.engine.model import hub, remote

    if is_link(model):
        progress("Reading the header", 0, 0)
        return [remote.open_url(model)]
    repository, quant = repository_of(model)
    wants_all = wants_all and quant is None
    cached = hub.find_cached(repository, quant)
    if not cached or (wants_all and cached.is_file()):
        progress(f"Reading the headers of {repository}", 0, 0)
        try:
            if files := remote.open_repository(repository, quant, wants_all=wants_all):
                return files
        except InputError:
            if not cached:  # Without a network, what is cached must do.
                raise
    return [ModelFile(hub_model(repository, quant, progress))]


def hub_model(repository: str, quant: str | None, progress: Progress) -> Path:
    """Return the GGUF file for a Hugging Face repository, converting it if it holds a checkpoint."""
    from llmtop.engine.model import hub

    path = hub.fetch(repository, quant, progress)
    if not path.is_dir():
        return path
    _owner, name = repository.split("/")
    return local_model(path, quant, progress, name)
