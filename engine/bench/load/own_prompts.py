"""Reads the user's own prompts from a JSON Lines file."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import read_text_file
from llmtop.engine.common.settings import MAX_CONTEXT

MOST_CHARACTERS = 256 << 20
EXPECTED_FORMAT = 'Each line is {"prompt": "..."} or {"messages": [...]}, with any other fields of a request'
Tokens = Annotated[int, Meta(ge=1, le=MAX_CONTEXT)]


class Entry(Struct):
    """The fields of a line that llmtop reads itself."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    options: dict[str, Any] | None = None  # Ollama's
    n: Literal[1] | None = None  # Several answers in one stream have no TPOT.


def read_jobs(path: Path, output_tokens: int) -> list[Job]:
    """Give a job for each line that is not blank. No error quotes a line, since it holds a prompt."""
    text = read_text_file(path, MOST_CHARACTERS)
    jobs = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = msgspec.json.decode(line, type=dict[str, Any])
            entry = msgspec.convert(fields, Entry)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} cannot be read ({error}). {EXPECTED_FORMAT}.") from None
        if not entry.prompt and not entry.messages:
            raise InputError(f"Line {number} of {path} holds no prompt. {EXPECTED_FORMAT}.")
        messages = entry.messages or [{"role": "user", "content": entry.prompt}]
        others = {name: value for name, value in fields.items() if name not in ("prompt", "messages", "max_tokens")}
        jobs.append(Job(messages, entry.max_completion_tokens or entry.max_tokens or output_tokens, others))
    if not jobs:
        raise InputError(f"{path} holds no prompt. {EXPECTED_FORMAT}.")
    return jobs
