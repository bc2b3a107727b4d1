"""Reads the user's own prompts from a JSON Lines file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from engine.bench.load.streaming import Job
from engine.errors import InputError
from engine.settings import MAX_CONTEXT
from engine.text_files import read_text_file

MOST_CHARACTERS = 256 << 20
EXPECTED_FORMAT = 'Each line is {"prompt": "..."} or {"messages": [...]}, with "max_tokens" if you like'


class Entry(Struct):
    """One line of the file."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_CONTEXT)] | None = None


def read_jobs(path: Path, output_tokens: int) -> list[Job]:
    """Give a job for each line that is not blank. No error quotes a line, since it holds a prompt."""
    text = read_text_file(path, MOST_CHARACTERS)
    jobs = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = msgspec.json.decode(line, type=Entry)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} cannot be read ({error}). {EXPECTED_FORMAT}.") from None
        if not entry.prompt and not entry.messages:
            raise InputError(f"Line {number} of {path} holds no prompt. {EXPECTED_FORMAT}.")
        messages = entry.messages or [{"role": "user", "content": entry.prompt}]
        jobs.append(Job(messages, entry.max_tokens or output_tokens))
    if not jobs:
        raise InputError(f"{path} holds no prompt. {EXPECTED_FORMAT}.")
    return jobs
