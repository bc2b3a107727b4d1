"""From what the user typed as MODEL to a GGUF file on this machine."""

from pathlib import Path

from engine.errors import InputError
from engine.files import cache_folder, replacing
from engine.model.convert import convert
from engine.progress import Progress

DEMO_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(progress: Progress) -> Path:
    name = DEMO_REPOSITORY.split("/")[1]
    target = cache_folder("models") / f"{name}-Q8_0.gguf"
    if target.is_file():
        return target
    from huggingface_hub import snapshot_download  # slow to import

    try:
        folder = snapshot_download(
            DEMO_REPOSITORY, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
        )
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        raise InputError(
            f"Cannot download {DEMO_REPOSITORY}: {error}. Check the network, or give a GGUF file."
        ) from None
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as scratch:
            convert(Path(folder), scratch, name, "Q8_0", progress)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}. Free some space, or set LLMTOP_CACHE.") from None
    return target


def resolve(model: str, progress: Progress) -> Path:
    path = Path(model).expanduser()
    if model == "demo" and not path.is_file():
        return demo(progress)
    if not path.exists():
        raise InputError(f"There is no file {model}. Check the path, or try `llmtop demo`.")
    return path
