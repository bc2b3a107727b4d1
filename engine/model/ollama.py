"""Reads Ollama's store, and never writes to it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.app_settings import moved_ollama_store

MODEL_LAYER = "application/vnd.ollama.image.model"
TENSOR_LAYER = "application/vnd.ollama.image.tensor"  # a model for MLX has these in place of a GGUF file
DEFAULT_HOST = "registry.ollama.ai"
DEFAULT_NAMESPACE = "library"
MAX_NAMES_SHOWN = 8


class Layer(msgspec.Struct, rename="camel"):
    """One file of a model, such as its weights or its template. The digest names its blob."""

    media_type: str
    digest: str


class Manifest(msgspec.Struct):
    """The list of a model's files, which Ollama keeps at manifests/HOST/NAMESPACE/MODEL/TAG."""

    layers: list[Layer] | None = None


def stores() -> list[Path]:
    """List the folders in which Ollama may keep models."""
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    moved = moved_ollama_store()
    return [moved, *usual] if moved and moved not in usual else usual


def short_name(parts: tuple[str, ...]) -> str:
    """Turn host, namespace, model and tag into the name that `ollama list` shows."""
    *path, tag = parts
    if path[0] in (DEFAULT_HOST, "ollama.com"):
        del path[0]
        if path[0] == DEFAULT_NAMESPACE:
            del path[0]
    return f"{'/'.join(path)}:{tag}"


def normalized(name: str) -> str:
    """Spell a name that the user typed as `short_name` does, and in lower case."""
    *path, model = name.lower().split("/")
    tag = "latest"
    if ":" in model:  # A colon before the last slash belongs to the host's port.
        model, _, tag = model.rpartition(":")
    if not path:
        path = [DEFAULT_NAMESPACE]
    if len(path) == 1:
        path.insert(0, DEFAULT_HOST)
    return short_name((*path, model, tag))


def manifests() -> Iterator[tuple[str, Path, Path]]:
    """Yield each model's name, manifest and store."""
    for store in stores():
        for folder in (store / "manifests-v2", store / "manifests"):
            paths = sorted(folder.glob("*/*/*/*")) if os.access(folder, os.X_OK) else []
            yield from ((short_name(path.relative_to(folder).parts), path, store) for path in paths)


def blob_of(manifest: Path, store: Path) -> Path:
    """Give the path of the GGUF file that a manifest names."""
    try:
        layers = msgspec.json.decode(manifest.read_bytes(), type=Manifest).layers or []
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read Ollama's manifest {manifest}: {error}. Pull the model again.") from None
    digest = next((layer.digest for layer in layers if layer.media_type == MODEL_LAYER), "")
    if not digest and any(layer.media_type == TENSOR_LAYER for layer in layers):
        raise InputError(f"{manifest} is a model for Ollama's MLX engine, and has no GGUF file. Pull a GGUF tag of it.")
    if not re.fullmatch(r"sha256[:-]\w+", digest):
        raise InputError(f"{manifest} names no GGUF file; it may be a cloud model. Pull one that runs locally.")
    return store / "blobs" / digest.replace(":", "-")


def find_blob(name: str) -> Path:
    """Give the GGUF file of a model such as `llama3.2:1b`. Of two stores that have it, the first counts."""
    wanted = normalized(name)
    known = set()
    for found, manifest, store in manifests():
        if found.lower() == wanted:
            return blob_of(manifest, store)
        known.add(found)
    others = f", or choose from {', '.join(sorted(known)[:MAX_NAMES_SHOWN])}" if known else ", or set OLLAMA_MODELS"
    raise InputError(f"Ollama's store has no model {name}. Run `ollama pull {name}`{others}.")
