"""Converts Hugging Face checkpoints to GGUF, once, one tensor at a time and without torch."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import cache_folder, replacing
from llmtop.engine.common.progress import Progress
from llmtop.engine.model.convert import gemma3, granite, lfm2, llama, phi3, qwen, whisper
from llmtop.engine.model.convert.checkpoint import Checkpoint, read_json
from llmtop.engine.model.convert.refusals import check_config
from llmtop.engine.model.convert.writing import Conversion, write
from llmtop.engine.model.file import ModelFile

logger = logging.getLogger(__name__)

CONVERTERS: dict[str, Callable[[Checkpoint], Conversion]] = {
    "gemma3": gemma3.plan,
    "gemma3_text": gemma3.plan,
    "granite": granite.plan,
    "granitemoehybrid": granite.plan,
    "lfm2": lfm2.plan,
    "llama": llama.plan,
    "mistral": llama.plan,
    "phi3": phi3.plan,
    "qwen2": qwen.plan,
    "qwen3": qwen.plan,
    "whisper": whisper.plan,
}
TYPES = ("Q8_0", "F32", "F16", "BF16")
MAX_NAME_CHARACTERS = 80  # of the model's name within the file's
REVISION = 3  # raised when a converter's output changes, so that cached files are made again


def converter_for(folder: Path, quant: str | None) -> Callable[[Checkpoint], Conversion]:
    """Give the function that plans a checkpoint's conversion, or refuse the checkpoint from its config alone."""
    if quant and quant.upper() not in TYPES:
        raise InputError(f"llmtop converts to {', '.join(TYPES)}, not to {quant}. Use one of those, or llama-quantize.")
    config = read_json(folder / "config.json")
    family = str(config.get("model_type"))
    if family not in CONVERTERS:
        remedy = "Convert it with llama.cpp's convert_hf_to_gguf.py, or find a GGUF of it"
        raise InputError(f"{folder} holds a {family!r} model, and llmtop converts {', '.join(CONVERTERS)}. {remedy}.")
    check_config(folder, config)
    return CONVERTERS[family]


def cached_path(checkpoint: Checkpoint, name: str, quant: str | None) -> Path:
    """Name a conversion in the cache. The name changes whenever one of the checkpoint's files does."""
    folder = checkpoint.folder
    sources = sorted({*checkpoint.files, *folder.glob("*.json"), *folder.glob("*.jinja")})
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources if path.exists()]
    digest = hashlib.sha256(ascii((REVISION, stamps)).encode()).hexdigest()[:8]
    safe_name = re.sub(r"[^A-Za-z0-9._-]", "_", name)[:MAX_NAME_CHARACTERS]
    return cache_folder("models") / f"{safe_name}-{digest}-{quant or 'original'}.gguf"


def converted(folder: Path, name: str, quant: str | None, progress: Progress, only: Path | None = None) -> Path:
    """Return the GGUF file of a checkpoint, and make it unless it is cached. `only` picks one safetensors file."""
    plan = converter_for(folder, quant)
    quant = quant and quant.upper()
    checkpoint = Checkpoint(folder, only)
    target = cached_path(checkpoint, name, quant)
    if is_whole(target):
        logger.info("Found the conversion of %s in the cache", folder)
        return target
    logger.info("Converting %s to %s", folder, target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            for abandoned in target.parent.glob(f".{target.name}.*.part"):  # by a process that was killed
                abandoned.unlink()
            if not is_whole(target):
                with replacing(target) as scratch:
                    write(plan(checkpoint), scratch, name, quant, progress)
    except OSError as error:
        cause = error.strerror or "there is no room for it"  # numpy reports a short write with no error number
        raise InputError(f"Cannot write {target}: {cause}. Free some space, or set LLMTOP_CACHE.") from None
    except (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{folder} is incomplete or inconsistent ({error!r}). Download it again.") from None
    return target


def is_whole(path: Path) -> bool:
    try:
        return bool(ModelFile(path).tensors)
    except InputError:
        return False
