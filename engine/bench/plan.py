"""Turns what the user asked `bench` to compare into the cells of a matrix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from msgspec.structs import replace

from engine.bench.axes import AXIS_OPTIONS, SHARED
from engine.bench.cells import Cell
from engine.errors import InputError
from engine.machine import usable_cores
from engine.profiling.spec import RunSpec
from engine.settings import Load, Settings

DEFAULT_LOAD = (128, 64)
GATE_LOAD = (16, 16)  # the verdict comes from the turns, so the runs before them are short
MAX_CELLS = 1024


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a benchmark is to compare."""

    models: Sequence[str] = ()
    binaries: Sequence[str] = ()  # paths of llama-bench
    ollama_models: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)  # what all cells have in common
    load: Load = field(default_factory=Load)
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the lists that were given, by option name
    is_gate: bool = False


def make_cells(plan: Plan) -> list[Cell]:
    """Returns one cell for each combination of the plan's values, with defaults for what it leaves open."""
    load = plan.load
    defaults: dict[str, Sequence[Any]] = {"threads": [usable_cores()]}
    if not load.audio:
        takes_turns = plan.is_gate and not (plan.binaries or plan.ollama_models)
        prompt_tokens, tokens = GATE_LOAD if takes_turns else DEFAULT_LOAD
        defaults["prompt_tokens"] = [prompt_tokens]
        if load.tokens is None:
            load = replace(load, tokens=tokens)
    # Outside programs alone are compared with each other, unless an engine is named too.
    if len(plan.binaries) < 2:
        defaults["engine"] = ["llama.cpp" if "library" in plan.values else plan.settings.engine]
    given = {**defaults, **plan.values}
    axes = {name: given.get(name, [None]) for name in AXIS_OPTIONS}
    if max(1, len(plan.models)) * math.prod(map(len, axes.values())) > MAX_CELLS:
        raise InputError(f"This matrix has more than {MAX_CELLS:,} cells. Shorten its lists.")

    def spec(model: str, chosen: dict[str, Any]) -> RunSpec:
        chosen = {name: value for name, value in chosen.items() if value is not None}
        of_load = {name: chosen.pop(name) for name in Load.__struct_fields__ if name in chosen}
        return RunSpec(model, replace(plan.settings, **chosen), replace(load, **of_load))

    cells = []
    for values in product(*(axes[name] for name in SHARED)):
        shared = dict(zip(SHARED, values, strict=True))
        for model in plan.models:
            for engine in filter(None, axes["engine"]):
                libraries = axes["library"] if engine == "llama.cpp" or "llama.cpp" not in axes["engine"] else [None]
                for library, delay in product(libraries, axes["delay"]):
                    own = {"engine": engine, "library": library, "delay": delay}
                    cells.append(Cell(spec(model, shared | own), engine))
            cells += [Cell(spec(model, shared), "llama-bench", binary) for binary in plan.binaries]
        cells += [Cell(spec(next(iter(plan.models), ""), shared), "ollama", name) for name in plan.ollama_models]
    return cells
