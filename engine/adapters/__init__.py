"""The server programs that llmtop knows. A new one is a file in this folder, and an entry in `ADAPTERS`."""

import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from llmtop.engine.adapters import llama_server, ollama, openai_style, sglang, vllm
from llmtop.engine.adapters.adapter import Adapter

ADAPTERS = (llama_server.ADAPTER, ollama.ADAPTER, vllm.ADAPTER, sglang.ADAPTER, *openai_style.ADAPTERS)

BY_NAME = {adapter.name: adapter for adapter in ADAPTERS}
BY_ENGINE = {adapter.engine: adapter for adapter in ADAPTERS}
ASKED = [adapter for adapter in ADAPTERS if adapter.api != "openai"]  # These can be watched from another machine too.
ALL_NAMES = f"{', '.join(adapter.name for adapter in ASKED[:-1])} or {ASKED[-1].name}"
PYTHON = re.compile(r"python[\d.]*")


def started_by(words: Sequence[str]) -> Adapter | None:
    """Tell a server by how it was started. Only the program counts, and not a wrapper that names it."""
    if words and PYTHON.fullmatch(Path(words[0]).name.lower().removesuffix(".exe")):
        words = list(dropwhile(lambda word: word.startswith("-"), words[1:]))
    program, verb, *_ = [*words, "", ""]
    beginning = f"{Path(program).name.lower().removesuffix('.exe')} {verb}"
    return next((adapter for adapter in ADAPTERS if re.fullmatch(adapter.started_as, beginning, re.DOTALL)), None)


def of_program(name: str) -> Adapter | None:
    """Find the server that a program such as llama-cli belongs with. The longest word that fits decides."""
    fitting = [adapter for adapter in ADAPTERS if adapter.word in name]
    return max(fitting, key=lambda adapter: len(adapter.word), default=None)


def uses_ggml(engine: str) -> bool:
    """Tell whether a server's engine, as a report names it, is one that the probe can see into."""
    return engine in BY_ENGINE and BY_ENGINE[engine].probe_command is not None
