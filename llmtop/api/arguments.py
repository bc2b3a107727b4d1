"""Checks the arguments of the Python API, as click checks those of the command line."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmtop.engine.analysis.gates import GATES
from llmtop.engine.common.errors import InputError
from llmtop.output.destination import Output, choose_output
from llmtop.requests import FilePath

Command = Sequence[FilePath | int | float]


def check_number(name: str, value: object, least: float = 0, most: float = math.inf, *, whole: bool = False) -> None:
    """Refuse a value that is no finite number in a range. None counts as left out."""
    if value is None:
        return
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_of_the_kind = isinstance(value, int) or not whole
        if is_of_the_kind and math.isfinite(value) and least <= value <= most:
            return
    kind = "a whole number" if whole else "a number"
    limits = f"of {least:,} or more" if most == math.inf else f"from {least:,} to {most:,}"
    raise InputError(f"The option {name} cannot be {value!r}. Give {kind} {limits}.")


def listed(name: str, given: Any) -> list[Any]:
    """Return the values that an option was given, whether as one value or as several."""
    is_one_delay = name == "delay" and isinstance(given, tuple) and given and isinstance(given[0], str)
    if is_one_delay or not isinstance(given, list | tuple | range):
        return [given]
    return list(given)


def check_assertions(assertions: Mapping[str, float] | None) -> None:
    """Refuse a gate that does not exist, and a limit that is no number."""
    for name, limit in (assertions or {}).items():
        if name not in GATES:
            raise InputError(f"There is no gate '{name}'. Choose from {', '.join(GATES)}.")
        check_number(f"assertions['{name}']", limit)


def check_names(options: Iterable[str], known: Sequence[str]) -> None:
    """Refuse the options that a function would ignore."""
    if unknown := set(options) - set(known):
        raise InputError(f"There is no option {min(unknown)} here. Choose from {', '.join(known)}.")


def words_of(command: Command) -> tuple[str, ...]:
    """Give a program's command line as strings."""
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise InputError("Give the command as a list of words, as in ['llama-server', '-m', 'model.gguf'].")
    return tuple(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command)


def output_to(path: FilePath, form: str | None, formats: tuple[str, ...], *, full: bool = False) -> Output:
    """Check the arguments of a result's `save`, which can write these `formats`."""
    if form is not None and form not in formats:
        raise InputError(f"There is no format '{form}'. Choose from {', '.join(formats)}.")
    return choose_output(formats, form, Path(path), full)
