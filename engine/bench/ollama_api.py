"""A client for the API of the Ollama that OLLAMA_HOST names."""

import ipaddress
import logging
import os
import time
import urllib.parse
from typing import Any, NamedTuple

import httpx
import msgspec

from engine.errors import EngineError

logger = logging.getLogger(__name__)

DEFAULT_PORT = 11434
MAX_ANSWER_BYTES = 64 << 20
MAX_QUOTED = 200  # characters of Ollama's own error message


class LoadedModel(msgspec.Struct):
    """One entry of /api/ps."""

    name: str = ""
    size: int = 0  # bytes
    size_vram: int = 0
    context_length: int = 0


class Answer(msgspec.Struct):
    """The fields that llmtop reads from any endpoint. Durations are nanoseconds. Ollama leaves out what is zero."""

    done: bool = False
    error: str = ""
    version: str = ""
    modelfile: str = ""
    parameters: str = ""  # a name and a value on each line
    models: list[LoadedModel] = []
    eval_count: int = 0
    eval_duration: int = 0
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    prompt_eval_duration: int = 0


class Reply(NamedTuple):
    """The last line of a streamed answer, and how long its first took to come."""

    answer: Answer
    first_seconds: float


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


def is_loopback(host: str) -> bool:
    """Says whether a host name or an address means this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_client() -> httpx.Client:
    """Returns a client for the Ollama at OLLAMA_HOST. A proxy is never used for this machine."""
    try:
        url = httpx.URL(address())
        return httpx.Client(base_url=url, trust_env=not is_loopback(url.host))
    except (ValueError, httpx.InvalidURL, ImportError) as error:  # a SOCKS proxy needs a further package
        raise EngineError(f"Cannot connect to Ollama: {error}. Check OLLAMA_HOST and the proxy's settings.") from None


class OllamaApi:
    """Sends requests that share one time limit, until that is renewed."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = time.perf_counter() + timeout
        self.client = open_client()

    def renew_deadline(self) -> None:
        """Gives the requests from now on the whole time limit again."""
        self.deadline = time.perf_counter() + self.timeout

    def call(self, endpoint: str, body: dict[str, Any] | None = None) -> Reply:
        """Sends one request, and reads its answer until the deadline. Hanging up makes Ollama stop generating."""
        logger.info("Asking Ollama for /api/%s", endpoint)
        too_slow = EngineError(f"Ollama took more than {self.timeout:g} s. Raise --timeout.")
        start = time.perf_counter()
        if start >= self.deadline:
            raise too_slow
        first_seconds = 0.0
        content = bytearray()
        method = "POST" if body else "GET"
        try:
            with self.client.stream(method, f"/api/{endpoint}", json=body, timeout=self.deadline - start) as response:
                for chunk in response.iter_bytes():
                    if not content:
                        first_seconds = time.perf_counter() - start
                    content += chunk
                    if time.perf_counter() > self.deadline:
                        raise too_slow
                    if len(content) > MAX_ANSWER_BYTES:
                        raise EngineError(f"Ollama's answer is over {MAX_ANSWER_BYTES >> 20} MB. Lower -n.")
        except httpx.ReadTimeout:
            raise too_slow from None
        except httpx.HTTPError as error:
            raise EngineError(f"No answer from Ollama: {error}. Start `ollama serve`, or set OLLAMA_HOST.") from None

        if not response.is_success:
            text = content[:MAX_QUOTED].decode(errors="replace").strip()
            raise EngineError(f"Ollama answered {response.status_code}: {text}")
        try:
            answer = msgspec.json.decode(content.strip().rpartition(b"\n")[2], type=Answer)
        except ValueError:
            raise EngineError(f"The answer to /api/{endpoint} is not Ollama's. Check OLLAMA_HOST.") from None
        if answer.error:
            raise EngineError(f"Ollama failed: {answer.error[:MAX_QUOTED]}")
        return Reply(answer, first_seconds)

    def close(self) -> None:
        """Closes the connection."""
        self.client.close()
