"""The table of everything in which two cells of a benchmark can differ.

The matrix, the labels, the sweeps, the recommendation, the columns and the arguments of outside programs all follow
from `AXES`. A flag that is not in the table becomes an axis through `flag_axis`. This module is light to import,
since the command line takes its list options from here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import AUTO_LAYERS, ENGINES

LLAMA_BENCH = "llama-bench"
OLLAMA = "ollama"
PEERS = frozenset({LLAMA_BENCH, OLLAMA})  # the outside programs
OUR_ENGINES = frozenset(ENGINES)
ALL_ENGINES = OUR_ENGINES | PEERS

Value = str | int | bool | tuple[str, float] | None


def show_plainly(value: Value) -> str:
    """Returns the value as text, which is empty if there is no value."""
    return "" if value is None else str(value)


def show_count(value: Value) -> str:
    """Returns a count as text, which is empty for the 0 that leaves the choice to the program."""
    return str(value) if value else ""


def show_switch(value: Value) -> str:
    """Returns a switch as llmtop's command line takes it."""
    if value is None:
        return "auto"
    return "on" if value else "off"


def show_gpu_layers(value: Value) -> str:
    """Returns a number of layers as llmtop's command line takes it."""
    return "auto" if value == AUTO_LAYERS else show_plainly(value)


def show_delay(value: Value) -> str:
    """Returns a delay as llmtop's command line takes it, such as `ffn_up=0.5`."""
    if not isinstance(value, tuple):
        return "none"
    stage, milliseconds = value
    return f"{stage}={milliseconds:g}"


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One thing in which cells can differ, and all that `bench` knows about it."""

    name: str  # of the option, and of the field that holds the value
    flag: str = ""  # on the command line; the model and the program have none
    # Where a cell keeps the value. The load is the work that is asked for, so it is never recommended.
    place: Literal["cell", "settings", "load", "flags"] = "settings"
    engines: frozenset[str] = ALL_ENGINES  # those that get a cell for each value
    # The flags or API options that get the value, by outside program. A program that is missing cannot set it.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    show: Callable[[Value], str] = show_plainly
    unset: Value = None  # the value that leaves the choice to an outside program
    implied: str = ""  # the shown value that a recommended command leaves out
    sweep: Literal["scaling", "attention"] | None = None  # what explains the plot of speed over this axis

    @property
    def title(self) -> str:
        """The heading of this axis's column."""
        return self.flag.lstrip("-")

    def options(self, program: str, value: Value) -> dict[str, Value]:
        """Returns the options that set this value in an outside program. These programs take a switch as 0 or 1."""
        if value == self.unset:
            return {}
        if isinstance(value, bool):
            value = int(value)
        return dict.fromkeys(self.spellings.get(program, ()), value)


MODEL = Axis(name="model", place="cell")
ENGINE = Axis(name="engine", flag="--engine", place="cell", engines=OUR_ENGINES)
PROGRAM = Axis(name="program", place="cell", engines=PEERS)
LIBRARY = Axis(name="library", flag="--library", engines=frozenset({"llama.cpp"}))
THREADS = Axis(
    name="threads",
    flag="--threads",
    spellings={LLAMA_BENCH: ("-t",), OLLAMA: ("num_thread",)},
    show=show_count,
    sweep="scaling",
)
DELAY = Axis(name="delay", flag="--delay", engines=OUR_ENGINES, show=show_delay, implied="none")
DEPTH = Axis(name="depth", flag="--depth", place="load", spellings={LLAMA_BENCH: ("-d",)}, sweep="attention")
PROMPT_TOKENS = Axis(
    name="prompt_tokens",
    flag="--prompt-tokens",
    place="load",
    spellings={LLAMA_BENCH: ("-p",), OLLAMA: ()},  # Ollama needs no option, because it gets a prompt of that length
)

# Labels and columns have this order.
AXES = (
    MODEL,
    ENGINE,
    PROGRAM,
    LIBRARY,
    THREADS,
    Axis(name="flash_attention", flag="--flash-attn", spellings={LLAMA_BENCH: ("-fa",)}, show=show_switch),
    Axis(name="cache_type", flag="--cache-type", spellings={LLAMA_BENCH: ("-ctk", "-ctv")}),
    Axis(
        name="batch",
        flag="--batch",
        spellings={LLAMA_BENCH: ("-b", "-ub"), OLLAMA: ("num_batch",)},
        unset=0,
        implied="0",
    ),
    Axis(
        name="gpu_layers",
        flag="--gpu-layers",
        spellings={LLAMA_BENCH: ("-ngl",), OLLAMA: ("num_gpu",)},
        show=show_gpu_layers,
        unset=AUTO_LAYERS,
        implied="0",
    ),
    DELAY,
    DEPTH,
    PROMPT_TOKENS,
)
LOAD_AXES = tuple(axis for axis in AXES if axis.place == "load")
SWEPT_AXES = tuple(axis for axis in AXES if axis.sweep)

# The axes that every engine has, as the matrix nests them: threads outermost, then the load, then the rest.
SHARED_AXES = (
    THREADS,
    *LOAD_AXES,
    *(axis for axis in AXES if axis.place == "settings" and axis.engines == ALL_ENGINES and axis is not THREADS),
)
ENGINE_AXES = tuple(axis for axis in AXES if axis.place == "settings" and axis.engines != ALL_ENGINES)
AXIS_OPTIONS = tuple(axis.name for axis in (ENGINE, *ENGINE_AXES, *SHARED_AXES))  # the options that take a list


def label_of(shown: Mapping[Axis, str]) -> str:
    """Returns values as a command line has them, each after its axis's flag. Empty ones are left out."""
    words = [f"{axis.flag} {text}" if axis.flag else text for axis, text in shown.items() if text]
    return " ".join(words)


def flag_axis(flag: str) -> Axis:
    """Returns an axis for a flag that is not in the table. Its values are text, and go to a command line unchanged."""
    if not re.fullmatch(r"--?[A-Za-z][A-Za-z0-9_.-]*", flag):
        raise InputError(f"{flag!r} is not a flag. Give one such as --poll.")
    if any(flag == axis.flag for axis in AXES):
        raise InputError(f"llmtop has its own {flag}. Give the values to that option.")
    return Axis(name=flag, flag=flag, place="flags", engines=frozenset({LLAMA_BENCH}))
