"""Reads Ollama's store, and never writes to it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.errors import InputError
from engine.model.app_settings import moved_ollama_store

MODEL_LAYER = "application/vnd.ollama.image.model"
TENSOR_LAYER = "application/vnd.ollama.image.tensor"  # a model for MLX has these in place of a GGUF file
DEFAULTS = ("registry.ollama.ai", "library")  # host and namespace


class Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class Manifest(msgspec.Struct):
    layers: list[Layer] | None = None


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    moved = moved_ollama_store()
    return [moved, *usual] if moved and moved not in usual else usual


def short_name(parts: tuple[str, ...]) -> str:
    """From host, namespace, model and tag to the name that `ollama list` shows."""
    *path, tag = parts
    for default in (DEFAULTS[0], "ollama.com"), DEFAULTS[1:]:
        if path[0] not in default:
            break
        del path[0]
    return f"{'/'.join(path)}:{tag}"


def manifests() -> Iterator[tuple[str, Path, Path]]:
    """Each model's name, manifest and store."""
    for store in stores():
        for folder in (store / "manifests-v2", store / "manifests"):
            paths = sorted(folder.glob("*/*/*/*")) if os.access(folder, os.X_OK) else []
            yield from ((short_name(path.relative_to(folder).parts), path, store) for path in paths)


def blob_of(manifest: Path, store: Path) -> Path:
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
    path, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "latest")
    parts = path.lower().split("/")
    wanted = short_name((*DEFAULTS[: max(0, 3 - len(parts))], *parts, tag.lower()))
    known = {found: (manifest, store) for found, manifest, store in reversed(list(manifests()))}
    if match := next((place for found, place in known.items() if found.lower() == wanted), None):
        return blob_of(*match)
    others = f", or choose from {', '.join(sorted(known)[:8])}" if known else ", or set OLLAMA_MODELS"
    raise InputError(f"Ollama's store has no model {name}. Run `ollama pull {name}`{others}.")
