"""Kinds of value that options take."""

import math
import re
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import read_text_file
from llmtop.engine.common.settings import GPU_LAYER_WORDS, MAX_PROMPT_BYTES
from llmtop.engine.machine.facts import default_threads, usable_cores
from llmtop.sizes import expand_size

SERVER_URL = re.compile(r"https?://(?!(www\.)?(hf|huggingface)\.co/)", re.IGNORECASE)  # the hub's are models
MAX_LIST = 256
MOST_SECONDS = 1_000_000  # of a budget or a timeout
PATH = click.Path(readable=False)  # for the shell to complete; whoever opens it says what is wrong with it


class Number(click.FloatRange):
    """A finite number, which may end in a percent sign. click's own range would let NaN through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value.removesuffix("%") if isinstance(value, str) else value, param, ctx)  # type: ignore[arg-type]
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


class Whole(click.IntRange):
    """A whole number in a range, which --help gives in plain words."""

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
    """Leave the completion of a file's name to the shell."""
    return [CompletionItem(incomplete, type="file")]


def switch(text: str) -> bool | None:
    """Read on, off or auto. For auto the engine decides, which None stands for."""
    try:
        return None if text.lower() == "auto" else bool(click.BOOL.convert(text, None, None))
    except click.BadParameter:
        raise ValueError(f"'{text}' is neither on nor off.") from None


def token_ids(text: str) -> tuple[int, ...]:
    """Read ids with commas or spaces between them, as in 1,2,3 or [1, 2, 3]."""
    try:
        return tuple(map(int, text.strip("[] \n").replace(",", " ").split()))
    except ValueError:
        raise ValueError("give whole numbers with commas between them, such as 1,2,3.") from None


def delay(text: str) -> tuple[str, float] | None:
    """Read STAGE=MS, or `none`, which in a list of `bench` is the cell without a delay."""
    if text == "none":
        return None
    if not (match := re.fullmatch(r"([\w.+]+)=(\d{1,4}(?:\.\d+)?)", text)):
        raise ValueError("give a stage and milliseconds, such as ffn_up=0.5.")
    return match[1], float(match[2])


def recording_path(name: str) -> Path | None:
    """An empty name records nothing, so that a script can pass a variable that is not set."""
    return Path(name).expanduser() if name else None


def prompt_file(name: str) -> str:
    """Read a prompt from a file. click puts the option's name before the message of a ValueError."""
    try:
        return read_text_file(Path(name), MAX_PROMPT_BYTES)
    except InputError as error:
        raise ValueError(str(error)) from None


def thread_sweep() -> list[int]:
    """List the numbers of threads to try: each up to 4, the even ones up to 8, and then every fourth."""
    cores = usable_cores()
    spaced = [count for count in (1, 2, 3, 4, 6, *range(8, cores + 1, 4)) if count <= cores]
    return sorted({*spaced, default_threads(), cores})


class ListOf(click.ParamType):  # type: ignore[type-arg]
    """Values with commas between them. Whole numbers may be ranges, and threads may be `sweep`."""

    name = "list"

    def __init__(self, kind: Any, *, unique: bool = True) -> None:
        self.kind = click.types.convert_type(kind)
        self.unique = unique

    def expand(self, item: str, option_name: str | None) -> list[str]:
        """Return the values that one item of the list stands for."""
        if item == "sweep" and option_name == "threads":
            return [str(count) for count in thread_sweep()]
        if isinstance(self.kind, Whole) and (ends := re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)):
            # One more than a list may hold is enough to have it refused. So is a backward range, left as it is.
            numbers = range(int(ends[1]), int(ends[2]) + 1)[: MAX_LIST + 1]
            return [str(number) for number in numbers] or [item]
        return [item]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = []
        for item in value.split(","):
            items += self.expand(item.strip(), param.name if param else None)
        if len(items) > MAX_LIST:
            self.fail(f"a list holds at most {MAX_LIST} values.", param, ctx)
        values = [self.kind.convert(item, param, ctx) for item in items]
        return list(dict.fromkeys(values)) if self.unique else values
