"""Kinds of value that options take."""

import math
import re
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from engine.machine import default_threads, usable_cores
from engine.settings import GPU_LAYER_WORDS, MAX_PROMPT_BYTES
from llmtop.sizes import expand_size

SERVER_URL = re.compile(r"https?://(?!(www\.)?(hf|huggingface)\.co/)", re.IGNORECASE)  # the hub's are models
MAX_LIST = 256
PATH = click.Path(readable=False)  # for the shell to complete; whoever opens it says what is wrong with it


class Number(click.FloatRange):
    """click's own range lets NaN through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value.removesuffix("%") if isinstance(value, str) else value, param, ctx)  # type: ignore[arg-type]
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


class Whole(click.IntRange):
    name = "number"

    def _describe_range(self) -> str:
        return f"{self.min} to {self.max}"


class TokenCount(Whole):
    """A number of tokens, which may be a size such as 8k."""

    name = "number, or a size such as 8k"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_size(value), param, ctx)  # type: ignore[arg-type]


class GpuLayers(Whole):
    """A number of layers, or one of the words that llama.cpp takes in its place."""

    name = "number, 'all' or 'auto'"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        word = str(value).lower()
        return GPU_LAYER_WORDS[word] if word in GPU_LAYER_WORDS else super().convert(value, param, ctx)


def file_names(_context: object = None, _parameter: object = None, incomplete: str = "") -> list[CompletionItem]:
    """Leaves the completion to the shell."""
    return [CompletionItem(incomplete, type="file")]


def switch(text: str) -> bool | None:
    try:
        return None if text.lower() == "auto" else bool(click.BOOL.convert(text, None, None))
    except click.BadParameter:
        raise ValueError(f"'{text}' is neither on nor off.") from None


def token_ids(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.strip("[] \n").replace(",", " ").split()))
    except ValueError:
        raise ValueError("give whole numbers with commas between them, such as 1,2,3.") from None


def delay(text: str) -> tuple[str, float] | None:
    if text == "none":
        return None
    if not (match := re.fullmatch(r"([\w.+]+)=(\d{1,4}(?:\.\d+)?)", text)):
        raise ValueError("give a stage and milliseconds, such as ffn_up=0.5.")
    return match[1], float(match[2])


def recording_path(name: str) -> Path | None:
    """An empty name records nothing, so that a script can pass a variable that is not set."""
    return Path(name).expanduser() if name else None


def prompt_file(name: str) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it in that encoding.") from None
    if len(text) > MAX_PROMPT_BYTES:
        raise ValueError(f"{name} has more than {MAX_PROMPT_BYTES:,} characters. Use a shorter one.")
    return text


class ListOf(click.ParamType):  # type: ignore[type-arg]
    """Values with commas between them. Whole numbers may be ranges, and threads may be `sweep`."""

    name = "list"

    def __init__(self, kind: Any, *, unique: bool = True) -> None:
        self.kind, self.unique = click.types.convert_type(kind), unique

    def expand(self, item: str, name: str | None) -> list[str]:
        if item == "sweep" and name == "threads":
            cores = usable_cores()
            spaced = [n for n in range(1, cores + 1) if n <= 4 or n % (4 if n > 8 else 2) == 0]
            return [str(n) for n in sorted({*spaced, default_threads(), cores})]
        if isinstance(self.kind, Whole) and (ends := re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)):
            return [str(n) for n in range(int(ends[1]), int(ends[2]) + 1)[: MAX_LIST + 1]] or [item]
        return [item]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = [each for item in value.split(",") for each in self.expand(item.strip(), param.name if param else None)]
        if len(items) > MAX_LIST:
            self.fail(f"a list holds at most {MAX_LIST} values.", param, ctx)
        values = [self.kind.convert(item, param, ctx) for item in items]
        return list(dict.fromkeys(values)) if self.unique else values
