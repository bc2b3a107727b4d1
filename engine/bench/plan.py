"""Turns what the user asked `bench` to compare into the cells of a matrix."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.bench.axes import (
    ENGINE,
    ENGINE_AXES,
    LLAMA_BENCH,
    OLLAMA,
    OUR_ENGINES,
    PROMPT_TOKENS,
    SHARED_AXES,
    Axis,
    Value,
    flag_axis,
)
from llmtop.engine.bench.cells import Cell
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Load, Settings
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.machine.facts import default_threads

DEFAULT_LOAD = Load(prompt_tokens=128, tokens=64)
GATE_LOAD = Load(prompt_tokens=16, tokens=16)  # the verdict comes from the turns, so the runs before them are short
MAX_CELLS = 1024


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    """What a benchmark is to compare."""

    models: Sequence[str] = ()
    binaries: Sequence[str] = ()  # paths of llama-bench
    ollama_models: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)  # what all cells have in common
    load: Load = field(default_factory=Load)
    values: Mapping[str, Sequence[Value]] = field(default_factory=dict)  # the lists that were given, by axis name
    flags: Mapping[str, Sequence[str]] = field(default_factory=dict)  # further axes, such as {"--poll": ["0", "50"]}
    is_gate: bool = False


class Contender(NamedTuple):
    """A model and what runs it."""

    model: str
    engine: str
    program: str = ""


def with_defaults(plan: BenchPlan) -> tuple[Load, dict[str, Sequence[Value]]]:
    """Returns the common load and the values of each axis by name, with defaults where the plan has none."""
    load = plan.load
    defaults: dict[str, Sequence[Value]] = {}
    if not load.audio:
        takes_turns = plan.is_gate and not (plan.binaries or plan.ollama_models)
        default_load = GATE_LOAD if takes_turns else DEFAULT_LOAD
        defaults[PROMPT_TOKENS.name] = [load.prompt_tokens or default_load.prompt_tokens]
        if load.tokens is None:
            load = replace(load, tokens=default_load.tokens)
    # Several llama-bench binaries are compared with each other alone, unless an engine is named too.
    if len(plan.binaries) < 2:
        defaults[ENGINE.name] = ["llama.cpp" if "library" in plan.values else plan.settings.engine]
    return load, {**defaults, **plan.values, **plan.flags}


def list_contenders(plan: BenchPlan, engines: Sequence[Value]) -> list[Contender]:
    """Returns each model on each engine and binary, and then Ollama's models."""
    contenders = []
    for model in plan.models:
        contenders += [Contender(model, str(engine)) for engine in engines]
        contenders += [Contender(model, LLAMA_BENCH, binary) for binary in plan.binaries]
    # Ollama runs its own copy, whose weights are compared with those of the first model.
    first_model = plan.models[0] if plan.models else ""
    contenders += [Contender(first_model, OLLAMA, name) for name in plan.ollama_models]
    return contenders


def applies(axis: Axis, engine: str, engines_in_matrix: set[str]) -> bool:
    """Says whether an engine gets a cell for each value of an axis."""
    if engine in axis.engines:
        return True
    # An option that no engine here takes still goes to ours, which then says why it cannot be used.
    return engine in OUR_ENGINES and axis.engines.isdisjoint(engines_in_matrix)


def combinations(axes: Iterable[Axis], values: Mapping[str, Sequence[Value]]) -> Iterator[dict[Axis, Value]]:
    """Yields every choice of one value for each axis that has values. The last axis changes fastest."""
    given = [axis for axis in axes if axis.name in values]
    for choice in product(*(values[axis.name] for axis in given)):
        yield dict(zip(given, choice, strict=True))


def make_cell(contender: Contender, settings: Settings, load: Load, choice: Mapping[Axis, Value]) -> Cell:
    """Returns the cell that has the chosen values in place of the common ones. A peer keeps its own defaults."""
    if contender.engine in OUR_ENGINES:
        settings = replace(settings, engine=contender.engine, threads=settings.threads or default_threads())
    flags = {}
    for axis, value in choice.items():
        if axis.place == "flags":
            flags[axis.flag] = axis.show(value)
        elif axis.place == "load":
            load = replace(load, **{axis.name: value})
        else:
            settings = replace(settings, **{axis.name: value})
    given = frozenset(axis.name for axis in choice)
    request = RunSpec(contender.model, settings, load)
    return Cell(request, contender.engine, contender.program, flags=flags, given=given)


def make_cells(plan: BenchPlan) -> list[Cell]:
    """Returns one cell for each combination of the plan's values, with defaults for what it leaves open."""
    load, values = with_defaults(plan)
    combination_count = math.prod(len(choices) for choices in values.values())
    if max(1, len(plan.models)) * combination_count > MAX_CELLS:
        raise InputError(f"This matrix has more than {MAX_CELLS:,} cells. Shorten its lists.")

    contenders = list_contenders(plan, values.get(ENGINE.name, ()))
    engines = {contender.engine for contender in contenders}
    flag_axes = [flag_axis(flag) for flag in plan.flags]
    for axis in flag_axes:
        if axis.engines.isdisjoint(engines):
            raise InputError(f"{axis.flag} is for an outside program's command line. Add --llama-bench PATH.")
        if not values[axis.name]:
            raise InputError(f"{axis.flag} has no values. Give at least one.")

    cells = []
    for shared in combinations(SHARED_AXES, values):
        for contender in contenders:
            own_axes = [axis for axis in (*ENGINE_AXES, *flag_axes) if applies(axis, contender.engine, engines)]
            for own in combinations(own_axes, values):
                cells.append(make_cell(contender, plan.settings, load, shared | own))
    return cells
