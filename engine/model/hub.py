"""Fetches models from Hugging Face, through its own client and cache.

The client is slow to import, so each function imports what it needs.
"""

import io
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import cache_folder, replacing
from llmtop.engine.common.progress import ByteCount, Progress
from llmtop.engine.model import convert
from llmtop.engine.model.file import shards_of
from llmtop.engine.model.file_names import DEFAULT_QUANTS, choose, is_later_shard, models_among

logger = logging.getLogger(__name__)

CHECKPOINT_FILES = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|model\.safetensors\.index)\.json|chat_template\.jinja|model[^/]*\.safetensors"
)
MAX_NAMES_SHOWN = 12
MAX_CAUSE_LENGTH = 160


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn what the client raises into one line. It lets the errors of its HTTP library through."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{repository} {explain(error, repository)}.{offer_cached(repository)}") from None


def find_cached(repository: str, quant: str | None) -> Path | None:
    for snapshot in snapshots(repository):
        if path := cached_model(snapshot, recalled_listing(repository), quant):
            logger.info("Found %s in the Hugging Face cache", repository)
            return path
    return None


def fetch(repository: str, quant: str | None, progress: Progress) -> Path:
    """Return a GGUF file or the folder of a checkpoint. What was fetched once needs no network again."""
    if path := find_cached(repository, quant):
        return path
    progress(f"Asking Hugging Face for {repository}", 0, 0)
    with explained(repository):
        return download(repository, quant, progress)


def file_sizes(repository: str) -> dict[str, int]:
    """Ask what the repository holds."""
    from huggingface_hub import RepoFile, list_repo_tree

    with explained(repository):
        entries = list_repo_tree(repository, recursive=True)
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    remember_listing(repository, list(sizes))
    return sizes


def no_such_quant(repository: str, quant: str | None, models: list[str]) -> InputError:
    return InputError(f"{repository} has no {quant} file. Choose from: {', '.join(models[:MAX_NAMES_SHOWN])}.")


def snapshots(repository: str) -> list[Path]:
    """Return the repository's folders in Hugging Face's cache, and in llama.cpp's, which has the same layout."""
    from huggingface_hub import constants, snapshot_download

    folders = []
    for cache in filter(None, (constants.HF_HUB_CACHE, os.environ.get("LLAMA_CACHE"))):
        with suppress(OSError, ValueError):
            # Asking for no file accepts a snapshot that holds only some of the repository.
            folder = snapshot_download(repository, cache_dir=cache, local_files_only=True, ignore_patterns="*")
            folders.append(Path(folder))
    return folders


def files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def listing_path(repository: str) -> Path:
    return cache_folder("listings") / f"{quote(repository, safe='')}.txt"


def remember_listing(repository: str, names: list[str]) -> None:
    """Keep the names of a repository's files. The cache alone cannot tell which quantization is the default."""
    path = listing_path(repository)
    with suppress(OSError):  # the next start then asks again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_text("\n".join(names), encoding="utf-8")


def recalled_listing(repository: str) -> list[str]:
    try:
        return listing_path(repository).read_text(encoding="utf-8").splitlines()
    except (OSError, ValueError):
        return []


def cached_model(snapshot: Path, listing: list[str], quant: str | None) -> Path | None:
    """Return what a download would give, if the snapshot is known to hold all of it."""
    if models_among(listing):
        names = choose(listing, quant)
    else:
        # Without a listing, a cached file can be taken for the default only if no other could be preferred to it.
        names = choose(files_in(snapshot), quant or DEFAULT_QUANTS[0])
        can_convert = quant is None or quant.upper() in convert.TYPES
        if not names and can_convert and is_whole_checkpoint(snapshot):
            return snapshot
    if names and (snapshot / names[0]).is_file():
        with suppress(InputError):  # a shard is missing
            return shards_of(snapshot / names[0])[0]
    return None


def is_whole_checkpoint(folder: Path) -> bool:
    """Tell whether a folder has all the files that a conversion needs."""
    parts = {"model.safetensors"}
    with suppress(OSError, ValueError, KeyError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        parts = set(index["weight_map"].values())
    return all((folder / name).is_file() for name in (*parts, "config.json", "tokenizer.json"))


def download(repository: str, quant: str | None, progress: Progress) -> Path:
    """Fetch the wanted GGUF file, or else the checkpoint."""
    listing = list(file_sizes(repository))
    for snapshot in snapshots(repository):
        if path := cached_model(snapshot, listing, quant):
            return path
    if names := choose(listing, quant):
        paths = [download_file(repository, name, progress) for name in names]
        return paths[0]
    if others := models_among(listing):
        raise no_such_quant(repository, quant, others)
    return download_checkpoint(repository, listing, quant, progress)


def download_checkpoint(repository: str, listing: list[str], quant: str | None, progress: Progress) -> Path:
    """Fetch the safetensors files with their config and tokenizer, and return their folder."""
    names = sorted(filter(CHECKPOINT_FILES.fullmatch, listing))
    weights = [name for name in names if name.endswith(".safetensors")]
    if "config.json" not in names or not weights:
        raise InputError(f"{repository} holds no GGUF model and no safetensors model. Give another repository.")
    folder = download_file(repository, "config.json", progress).parent
    convert.converter_for(folder, quant)  # refuses before the weights are fetched
    small_files = [name for name in names if name not in ("config.json", *weights)]
    for name in (*small_files, *weights):  # once the weights are there, so is the rest
        download_file(repository, name, progress)
    return folder


def download_file(repository: str, name: str, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download

    logger.info("Downloading %s from %s", name, repository)
    return Path(hf_hub_download(repository, name, tqdm_class=progress_bar_class(name, progress)))


def progress_bar_class(name: str, progress: Progress) -> Any:
    """Return a tqdm class that draws nothing, and tells `progress` how far the download of one file is.

    A Xet download makes two bars, for the bytes written and the bytes received, and changes the total of the second
    as it goes. So the size is taken from the first bar, and the position from whichever is further.
    """
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        """All bars of one file share the class's two counts of bytes."""

        file_size = 0
        furthest = 0

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            options |= {"file": io.StringIO(), "disable": False, "position": 0}
            super().__init__(*arguments, **options)

        def display(self, *_: Any, **__: Any) -> None:
            Reporter.file_size = Reporter.file_size or int(self.total or 0)
            Reporter.furthest = max(Reporter.furthest, int(self.n))
            if Reporter.file_size:
                Reporter.furthest = min(Reporter.furthest, Reporter.file_size)
            progress(f"Downloading {name}", Reporter.furthest, ByteCount(Reporter.file_size))

    return Reporter


def explain(error: BaseException, repository: str) -> str:
    """Return the cause of a failed download and its remedy, as words that follow the repository's name."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the client words every failed request for a file as a miss in its cache
    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is no file here and no public Hugging Face repository. Check the name, or run `hf auth login`"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "cannot be looked up, because HF_HUB_OFFLINE is set. Unset it"
    if isinstance(error, errors.HfHubHTTPError):
        return explain_status(error.response.status_code)
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be saved: {error.strerror}. Check the free space and the permissions, or set HF_HUB_CACHE"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = lines[0][:MAX_CAUSE_LENGTH].rstrip(".")
    return f"is no file here, and cannot be downloaded: {cause}. Check the name, the network and the free space"


def explain_status(status: int) -> str:
    """Word an HTTP error as `explain` does."""
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"cannot be downloaded: access was refused (HTTP {status}). "
            "Run `hf auth login` with a token that may read it, or check whether a proxy or mirror blocks it"
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"cannot be downloaded: there were too many requests (HTTP {status}). Wait, or run `hf auth login`"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"cannot be downloaded: the server failed (HTTP {status}). Try again later"
    return f"is no file here, and the server answered HTTP {status}. Check the name, and HF_ENDPOINT if it is set"


def offer_cached(repository: str) -> str:
    """Return a sentence that tells how to open a file of the repository that is cached, if there is one."""
    for snapshot in snapshots(repository):
        for name in models_among(files_in(snapshot)):
            if not is_later_shard(name):
                return f" To open a file that is cached, give {repository}:{Path(name).name}."
    return ""
