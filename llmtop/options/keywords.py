"""Checks the keywords of the Python API by the same declarations as the options of the command line."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from llmtop.engine.analysis.gates import GATES
from llmtop.engine.common.errors import InputError
from llmtop.options.groups import Gates
from llmtop.options.table import Option
from llmtop.options.values import ListOf, Number, Whole, recording_path
from llmtop.requests import FilePath

Command = Sequence[FilePath | int | float]


def checked_number(name: str, value: object, kind: Number | Whole) -> object:
    """Refuse a value that is no finite number in the range."""
    is_whole = isinstance(kind, Whole)
    least = kind.min or 0
    is_number = isinstance(value, int if is_whole else int | float) and not isinstance(value, bool)
    if is_number and isinstance(value, int | float) and least <= value <= (kind.max or math.inf) and value < math.inf:
        return value
    limits = f"of {least:,} or more" if kind.max is None else f"from {least:,} to {kind.max:,}"
    raise InputError(f"The option {name} cannot be {value!r}. Give a {'whole ' if is_whole else ''}number {limits}.")


def listed(name: str, given: Any) -> list[Any]:
    """Return the values that an option was given, whether as one value or as several."""
    is_one_delay = name == "delay" and isinstance(given, tuple) and given and isinstance(given[0], str)
    if is_one_delay or not isinstance(given, list | tuple | range):
        return [given]
    return list(given)


def checked_value(name: str, value: Any, kind: Any) -> Any:
    """Return what the command line would make of one keyword's value."""
    if kind is None:
        return bool(value)
    if isinstance(kind, Number | Whole):
        return checked_number(name, value, kind)
    if isinstance(kind, ListOf):
        values = [checked_value(name, each, kind.kind) for each in listed(name, value) if each is not None]
        if not values:
            raise InputError(f"The option {name} has no values. Give at least one.")
        return list(dict.fromkeys(values)) if kind.unique else values
    if isinstance(kind, click.Choice) and value not in kind.choices:
        raise InputError(f"There is no {name} {value!r}. Choose from {', '.join(kind.choices)}.")
    if isinstance(kind, click.Path):
        return Path(value).expanduser() if kind.type is Path else os.fspath(value)
    return kind(os.fspath(value) if kind is recording_path else value)


def checked(table: Mapping[str, Option], **keywords: Any) -> dict[str, Any]:
    """Return the keywords that the table declares, as its options would arrive. None counts as left out."""
    given = {name: value for name, value in keywords.items() if name in table and value is not None}
    return {name: checked_value(name, value, table[name].kind) for name, value in given.items()}


def checked_gates(assertions: Mapping[str, float] | None) -> Gates:
    """Refuse a gate that does not exist, and a limit that is no number."""
    for name, limit in (assertions or {}).items():
        if name not in GATES:
            raise InputError(f"There is no gate '{name}'. Choose from {', '.join(GATES)}.")
        checked_number(f"assertions['{name}']", limit, Number(0))
    return Gates(assertions or {})


def check_names(options: Iterable[str], known: Sequence[str]) -> None:
    """Refuse the options that a function would ignore."""
    if unknown := set(options) - set(known):
        raise InputError(f"There is no option {min(unknown)} here. Choose from {', '.join(known)}.")


def words_of(command: Command) -> tuple[str, ...]:
    """Give a program's command line as strings."""
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise InputError("Give the command as a list of words, as in ['llama-server', '-m', 'model.gguf'].")
    return tuple(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command)
