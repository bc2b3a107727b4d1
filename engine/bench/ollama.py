"""A running Ollama as a peer. It is only asked to show and to generate, which changes nothing in its store."""

import hashlib
import http.client
import logging
import os
import random
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from engine.analysis.totals import ratio
from engine.bench.axes import OLLAMA, SHARED_AXES, Value
from engine.bench.cells import Cell, Sample
from engine.bench.text import SAMPLE_TEXT
from engine.errors import EngineError
from engine.profiling.spec import RunSpec
from engine.progress import Progress
from engine.settings import DEFAULT_CONTEXT, Load, Settings

logger = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 64 << 20
WORDS = sorted(set(re.findall(r"\b[a-z]{2,5}\b", SAMPLE_TEXT)))  # short ones, mostly one token each
CONTINUATION = "count: 1, 2, 3, 4,"  # Ollama stops at an end token, so the prompt invites a long answer


class Answer(msgspec.Struct):
    """Durations are nanoseconds. Ollama leaves out what is zero."""

    done: bool = False
    error: str = ""
    version: str = ""
    modelfile: str = ""
    eval_count: int = 0
    eval_duration: int = 0
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    prompt_eval_duration: int = 0


def address() -> str:
    """OLLAMA_HOST may lack a scheme or a port, and a server's may name every interface."""
    host = os.environ.get("OLLAMA_HOST", "").strip(" \"'")
    parts = urllib.parse.urlsplit(host if "://" in host else f"http://{host}")
    if parts.scheme not in ("http", "https"):
        raise ValueError("it is no HTTP address")
    name = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname or "", parts.hostname or "")
    port = f":{parts.port or 11434}" if parts.port or "://" not in host else ""
    return f"{parts.scheme}://{f'[{name}]' if ':' in name else name}{port}{parts.path.rstrip('/')}"


@cache
def file_digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_what_cannot_be_set(cell: Cell) -> None:
    """Raises an error if the cell departs from the defaults on an axis for which Ollama has no option."""
    defaults = Cell(RunSpec("", Settings(), Load()), OLLAMA)
    unsupported = [axis for axis in SHARED_AXES if OLLAMA not in axis.spellings]
    if cell.request.load.audio or any(cell.value(axis) != defaults.value(axis) for axis in unsupported):
        raise EngineError("Ollama's API cannot set a depth, audio, flash attention or a cache type. Leave those out.")


class Ollama:
    """Measures a cell through the API of a running Ollama."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None:
        self.cell = cell
        self.timeout = timeout
        self.first_words = random.sample(WORDS, len(WORDS))
        refuse_what_cannot_be_set(cell)
        cell.version = f"Ollama {self.call('version', None)[0].version}"
        cell.includes = "its own counters, with sampling, on a new text for each run; first token as its client sees it"
        blob = re.search(
            r"^FROM .*sha256[-:](\w{64})", self.call("show", {"model": cell.program})[0].modelfile, re.MULTILINE
        )
        progress("Comparing Ollama's weights", 0, 0)
        cell.same_weights = blob[1] == file_digest(cell.model.path) if blob and cell.model else None
        load = cell.request.load
        positions = 2 * (load.prompt_tokens or 0) + (load.tokens or 0)  # a word may take two tokens
        context = cell.request.settings.context or max(DEFAULT_CONTEXT, positions)
        self.options: dict[str, Value] = {"temperature": 0, "repeat_penalty": 1, "num_ctx": context}
        self.options |= cell.peer_options()
        self.words = load.prompt_tokens or 1
        for _ in range(2):  # warms up, and finds how many words make the wanted tokens
            self.words = max(1, self.words + (load.prompt_tokens or 1) - self.generate(2)[0].prompt_eval_count)

    def call(self, endpoint: str, body: dict[str, Any] | None) -> tuple[Answer, float]:
        """The last line of the answer, and the seconds until its first."""
        logger.info("Asking Ollama for /api/%s", endpoint)
        start = time.perf_counter()
        first = 0.0
        answer = Answer()
        read = 0
        try:
            request = urllib.request.Request(f"{address()}/api/{endpoint}", msgspec.json.encode(body) if body else None)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=self.timeout
            ) as stream:
                while line := stream.readline(MAX_ANSWER_BYTES):
                    first = first or time.perf_counter() - start
                    read += len(line)
                    if time.perf_counter() - start > self.timeout or read >= MAX_ANSWER_BYTES:
                        raise TimeoutError("timed out")
                    answer = msgspec.json.decode(line, type=Answer) if line.strip() else answer
        except urllib.error.HTTPError as error:
            raise EngineError(
                f"Ollama answered {error.code}: {error.read(200).decode(errors='replace').strip()}"
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise EngineError(
                f"No answer from Ollama: {cause}. Start `ollama serve`, or set OLLAMA_HOST or --timeout."
            ) from None
        if answer.error:
            raise EngineError(f"Ollama failed: {answer.error[:200]}")
        return answer, first

    def generate(self, tokens: int) -> tuple[Answer, float]:
        """Ollama counts a cached prefix and does not time it, so no two prompts begin alike."""
        self.first_words.append(self.first_words.pop(0))
        prompt = " ".join([self.first_words[0], *random.choices(WORDS, k=self.words - 1), CONTINUATION])
        return self.call(
            "generate",
            {
                "model": self.cell.program,
                "prompt": prompt,
                "raw": True,
                "options": self.options | {"num_predict": tokens},
            },
        )

    def run(self) -> Sample:
        wanted = self.cell.request.load.tokens or 1
        answer, first = self.generate(wanted)
        for _ in range(3):
            if 2 * answer.eval_count < wanted:  # it met an end token early
                answer, first = self.generate(wanted)
        if not answer.done or not answer.eval_duration:
            raise EngineError("Ollama's answer has no decode counters. Try another model.")
        prefill = ratio(answer.prompt_eval_count - answer.prompt_eval_cached_count, answer.prompt_eval_duration, 1e9)
        return Sample(ratio(answer.eval_count, answer.eval_duration, 1e9), prefill, 1000 * first)

    def close(self) -> None:
        """The server unloads the model when it sees fit."""
