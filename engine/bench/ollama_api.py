"""A client for the API of Ollama, by default of the one that OLLAMA_HOST names."""

import logging
import os
import re
import time
import urllib.parse
from datetime import datetime
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec

from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.common.redaction import redacted
from llmtop.engine.servers.http import Client, Unanswered, Unreachable

logger = logging.getLogger(__name__)

DEFAULT_PORT = 11434
MAX_QUOTED = 200  # characters of Ollama's own error message


class LoadedModel(msgspec.Struct):
    """One entry of /api/ps."""

    name: str = ""
    size: int = 0  # bytes
    size_vram: int = 0
    context_length: int = 0
    expires_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class Answer(msgspec.Struct):
    """The fields that llmtop reads from any endpoint. Durations are nanoseconds. Ollama leaves out what is zero."""

    done: bool = False
    error: str = ""
    version: str = ""
    modelfile: str = ""
    parameters: str = ""  # a name and a value on each line
    model_info: dict[str, Any] | None = None  # the keys of its GGUF file
    models: list[LoadedModel] = []
    eval_count: int = 0
    eval_duration: int = 0
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    prompt_eval_duration: int = 0

    @property
    def trained_context(self) -> int:
        """The longest context of the model that /api/show describes, or 0 if that is not told."""
        keys = self.model_info or {}
        context = keys.get(f"{keys.get('general.architecture')}.context_length")
        return context if isinstance(context, int) else 0


class Reply(NamedTuple):
    """The last line of a streamed answer, and how long its first took to come."""

    answer: Answer
    first_seconds: float


def named(models: list[LoadedModel], name: str) -> LoadedModel:
    """Returns the entry of /api/ps for a name as a user gives it, or an empty one."""
    short = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return next((model for model in models if model.name.lower() in (short, f"{short}:latest")), LoadedModel())


def whole_parameters(text: str) -> dict[str, int]:
    """Returns those of a model's parameters that are whole numbers, such as num_thread."""
    return {name: int(value) for name, value in re.findall(r"^(\w+) +(-?\d{1,9}) *$", text, re.MULTILINE)}


def address() -> str:
    """Returns Ollama's URL. OLLAMA_HOST may lack a scheme or a port, and a server's may name every interface."""
    host = os.environ.get("OLLAMA_HOST", "").strip(" \"'")
    has_scheme = "://" in host
    parts = urllib.parse.urlsplit(host if has_scheme else f"http://{host}")
    if parts.scheme not in ("http", "https"):
        raise ValueError("it is no HTTP address")
    name = parts.hostname or "127.0.0.1"
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    if ":" in name:
        name = f"[{name}]"
    if parts.port or not has_scheme:
        name += f":{parts.port or DEFAULT_PORT}"
    return f"{parts.scheme}://{name}{parts.path.rstrip('/')}"


class OllamaApi:
    """Sends requests that share one time limit, until that is renewed."""

    def __init__(self, timeout: float, url: str | None = None, key: str | None = None) -> None:
        self.timeout = timeout
        self.deadline = time.perf_counter() + timeout
        try:
            self.client = Client(url or address(), key)
        except ValueError as error:
            raise EngineError(f"Cannot connect to Ollama: {error}. Check OLLAMA_HOST.") from None

    def renew_deadline(self) -> None:
        """Gives the requests from now on the whole time limit again."""
        self.deadline = time.perf_counter() + self.timeout

    def call(self, endpoint: str, body: dict[str, Any] | None = None) -> Reply:
        """Sends one request, and reads its answer until the deadline."""
        logger.info("Asking Ollama for /api/%s", endpoint)
        start = time.perf_counter()
        seconds = self.deadline - start
        path = f"/api/{endpoint}"
        try:
            if seconds <= 0:
                raise self.client.unanswered(0)
            status, content, first_byte_at = (
                self.client.post(path, body, seconds) if body else self.client.get_within(path, seconds)
            )
        except InputError as error:
            if isinstance(error, Unanswered) or time.perf_counter() > self.deadline:
                raise EngineError(f"Ollama took more than {self.timeout:g} s. Raise --timeout.") from None
            remedy = " Start `ollama serve`, or set OLLAMA_HOST." if isinstance(error, Unreachable) else ""
            raise EngineError(f"No answer from Ollama. {error}{remedy}") from None
        if not httpx.codes.is_success(status):
            text = redacted(content.decode(errors="replace"))[:MAX_QUOTED].strip()
            raise EngineError(f"Ollama answered {status}: {text}")
        try:
            answer = msgspec.json.decode(content.strip().rpartition(b"\n")[2], type=Answer)
        except ValueError:
            raise EngineError(f"The answer to /api/{endpoint} is not Ollama's. Check its address.") from None
        if answer.error:
            raise EngineError(f"Ollama failed: {redacted(answer.error)[:MAX_QUOTED]}")
        return Reply(answer, first_byte_at - start)

    def loaded_models(self) -> list[LoadedModel]:
        """Returns what the server says of the models in memory."""
        return self.call("ps").answer.models

    def loaded_model(self, name: str) -> LoadedModel:
        """Returns what the server says of one of those, which is nothing if it is not loaded."""
        return named(self.loaded_models(), name)

    def close(self) -> None:
        """Closes the connection."""
        self.client.session.close()
