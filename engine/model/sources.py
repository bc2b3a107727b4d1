"""From what the user typed as MODEL to a GGUF file on this machine.

The converter and the stores are slow to import, and the path of a GGUF file needs none of them.
"""

import logging
import re
from pathlib import Path

from engine.errors import InputError
from engine.model.file_names import is_later_shard, matching
from engine.progress import Progress

logger = logging.getLogger(__name__)

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
REPOSITORY = re.compile(r"(?:(?:https://)?(?:hf\.co|huggingface\.co)/|hf:)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


def converted(folder: Path, name: str, quant: str | None, progress: Progress, only: Path | None = None) -> Path:
    from engine.model import convert

    return convert.converted(folder, name, quant, progress, only=only)


def local(path: Path, quant: str | None, progress: Progress, name: str = "") -> Path:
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
    found = (
        f"several models ({', '.join(models[:4])})" if models else "no GGUF file, nor safetensors with a config.json"
    )
    raise InputError(f"The folder {path} holds {found}. Give the path of one model.")


def resolve(model: str, progress: Progress) -> Path:
    """Return the GGUF file that MODEL stands for, after downloading or converting it if that is needed."""
    path = locate(model, progress)
    logger.info("The model %s is the file %s", model, path.absolute())
    return path


def locate(model: str, progress: Progress) -> Path:
    try:
        if Path(model).expanduser().exists() and not (model == "demo" and Path(model).is_dir()):
            return local(Path(model).expanduser(), None, progress)
        if model.startswith("ollama:"):
            from engine.model import ollama

            return ollama.find_blob(model.removeprefix("ollama:"))
        where = DEMO if model == "demo" else model
        where, quant = (match[1], match[2]) if (match := re.fullmatch(r"(.+):([\w.-]+)", where)) else (where, None)
        if Path(where).expanduser().exists():
            return local(Path(where).expanduser(), quant, progress)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot open {model}: {getattr(error, 'strerror', error)}. Check the path.") from None
    repository = REPOSITORY.fullmatch(where)
    if not repository or where.lower().endswith((".gguf", ".safetensors", ".json", ".bin")):
        raise InputError(f"There is no file {model}. Check the path, or try `llmtop demo`.")
    from engine.model import hub

    path = hub.fetch(repository[1], quant, progress)
    return local(path, quant, progress, repository[1].split("/")[1]) if path.is_dir() else path
