"""Opens a model on a web server or on Hugging Face by its header alone, with range requests."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import aiohttp
import fsspec
import httpx
from fsspec.implementations.http import HTTPFile

from llmtop.engine.common.errors import InputError
from llmtop.engine.model import hub
from llmtop.engine.model.file import SNIFFED_BYTES, ModelFile, check_is_gguf, shard_names
from llmtop.engine.model.file_names import choose, is_later_shard, models_among
from llmtop.engine.model.header import CutShort, HeaderParser, Tensor

FIRST_BYTES = 1 << 20  # A header that is longer is asked for in growing parts.
MOST_HEADER_BYTES = 256 << 20
MOST_MODELS = 100  # of one repository
MOST_SHARDS = 1000
MOST_CHECKPOINT_BYTES = 2 * 10**9  # Safetensors must be downloaded and converted to be described.
MODELS_AT_A_TIME = 8
TIMEOUT_SECONDS = 30
HUB_FILE = re.compile(r"https://(?:hf\.co|huggingface\.co)/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?#]+).*")


def cause_of(error: BaseException) -> str:
    """Say why a request failed and what to do, without the address, which may hold a key."""
    error = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
    if isinstance(error, aiohttp.ClientResponseError):
        is_refused = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        remedy = "Give a link that needs no login" if is_refused else "Check the address"
        return f"the server answered HTTP {error.status}. {remedy}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "its certificate is not trusted. Set SSL_CERT_FILE to a file with its authority's"
    return "the server does not answer. Check the address and the network"


def read_header(url: httpx.URL, shown: Path, headers: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Ask for more and more of a file's start, until that holds its header."""
    no_ranges = InputError(f"The server of {shown} cannot send a part of a file. Download it, and give its path.")
    timeout = aiohttp.ClientTimeout(connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
    client = {"trust_env": True, "timeout": timeout, "requote_redirect_url": False}  # A signed address must stay.
    files = fsspec.filesystem("http", encoded=True, client_kwargs=client, headers=dict(headers))
    try:
        with files.open(str(url), cache_type="none") as file:
            start = file.read(SNIFFED_BYTES)
            check_is_gguf(shown, start)
            if not isinstance(file, HTTPFile):
                raise no_ranges
            while len(start) < MOST_HEADER_BYTES:
                more = file.read(max(FIRST_BYTES, len(start)))
                start += more
                try:
                    return HeaderParser(shown, start, file.size).parse()
                except CutShort as short:
                    if short.needed > file.size or not more:
                        raise
    except (aiohttp.ClientError, OSError, fsspec.FSTimeoutError) as error:
        raise InputError(f"Cannot read {shown}: {cause_of(error)}.") from None
    except ValueError:
        raise no_ranges from None
    raise InputError(f"{shown} has a header of over {MOST_HEADER_BYTES >> 20} MiB. Check that it is a model.")


class RemoteModelFile(ModelFile):
    """Its tensors have their shapes and sizes, and no weights. Its path is its address, without any key or query."""

    def __init__(self, url: httpx.URL, headers: Mapping[str, str] | None = None) -> None:
        self.url = url
        self.headers = headers or {}
        super().__init__(Path(url.netloc.decode() + url.path))

    def find_shards(self) -> list[Path]:
        shards = shard_names(self.path)
        if len(shards) > MOST_SHARDS:
            raise InputError(f"{self.path} claims {len(shards):,} shards, and the limit is {MOST_SHARDS:,}.")
        return shards

    def read_header(self, shard: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        url = self.url
        if shard != self.path:
            url = url.copy_with(path=f"{url.path.rpartition('/')[0]}/{shard.name}")
        return read_header(url, shard, self.headers)


def hub_file(repository: str, name: str, revision: str | None = None) -> RemoteModelFile:
    """Open a file with the user's token. Hugging Face's own client first says if and why it is closed to them."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    with hub.explained(repository):
        url = hf_hub_url(repository, name, revision=revision)
        get_hf_file_metadata(url)
    return RemoteModelFile(httpx.URL(url), build_hf_headers())


def open_url(address: str) -> RemoteModelFile:
    if on_hub := HUB_FILE.fullmatch(address):
        repository, revision, name = map(unquote, on_hub.groups())
        return hub_file(repository, name, revision)
    try:
        return RemoteModelFile(httpx.URL(address))
    except httpx.InvalidURL as error:
        raise InputError(f"This is no address: {error}. Give the link of a .gguf file.") from None


def open_repository(repository: str, quant: str | None, *, wants_all: bool) -> list[ModelFile]:
    """Open one quantization, or all with the smallest first. Give none if there is only a small checkpoint."""
    sizes = hub.file_sizes(repository)
    listing = list(sizes)
    models = [name for name in models_among(listing) if not is_later_shard(name)]
    if not models:
        weight_bytes = sum(size for name, size in sizes.items() if hub.CHECKPOINT_FILES.fullmatch(name))
        if weight_bytes > MOST_CHECKPOINT_BYTES:
            cause = f"{repository} has no GGUF file, and its safetensors are a download of {weight_bytes / 1e9:.1f} GB"
            raise InputError(f"{cause}. Give a repository of GGUF files, or run `llmtop profile` on it first.")
        return []
    names = models if wants_all else choose(listing, quant)[:1]
    if not names:
        raise hub.no_such_quant(repository, quant, models)
    if len(names) > MOST_MODELS:
        raise InputError(f"{repository} has {len(names)} models, and the limit is {MOST_MODELS}. Add :QUANT for one.")
    with ThreadPoolExecutor(MODELS_AT_A_TIME) as pool:
        return sorted(pool.map(lambda name: hub_file(repository, name), names), key=lambda file: file.weight_bytes)
