"""A cell of the matrix, the samples that it gives, and what everything that can be benchmarked offers."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from llmtop.engine.analysis.intervals import TimeRatio
from llmtop.engine.bench.axes import AXES, MODEL, PEERS, Axis, Value, flag_axis, label_of
from llmtop.engine.bench.experiment import FIXED_ROUNDS, Experiment
from llmtop.engine.common.progress import Progress
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.records.descriptions import ModelInfo


def known(figures: Iterable[float | None]) -> list[float]:
    """Returns the figures that a program did report."""
    return [figure for figure in figures if figure is not None]


def mean(figures: Iterable[float | None]) -> float | None:
    """Returns the mean of the known figures, or None if there are none."""
    reported = known(figures)
    return statistics.fmean(reported) if reported else None


def deviation(figures: Sequence[float]) -> float | None:
    """Returns the standard deviation, or None if there are too few figures for one."""
    return statistics.stdev(figures) if len(figures) > 1 else None


class Sample(NamedTuple):
    """The figures of one run. What a program does not report is None."""

    decode_tok_s: float | None
    prefill_tok_s: float | None
    ttft_ms: float | None = None
    forward_tok_s: float | None = None  # decode without sampling
    peak_rss_mb: float | None = None
    rtf: float | None = None  # real-time factor: seconds of work for a second of sound
    stage_ms: dict[str, float] | None = None  # for one token, by stage
    matmul_ms: float | None = None  # for one token, in the stages that multiply by weights

    @property
    def speed(self) -> float | None:
        """What cells are compared by: seconds of sound a second, or else tokens a second."""
        return 1 / self.rtf if self.rtf else self.decode_tok_s


class Effective(NamedTuple):
    """The settings with which a cell ran. None stands for one that a program chose and did not report."""

    threads: int | None = None
    context: int | None = None
    batch: int | None = None
    flash_attention: bool | None = None
    cache_type: str | None = None
    gpu_layers: int | None = None
    device: str | None = None  # what an outside program says of where it ran


@dataclass(eq=False)
class Cell:
    """One configuration in a benchmark, and what has been measured of it so far."""

    request: RunSpec
    engine: str  # a backend, llama-bench or ollama
    program: str = ""  # llama-bench's path, or Ollama's name for the model
    flags: dict[str, str] = field(default_factory=dict)  # the values of axes that are not in the table, by flag
    loaded_options: dict[str, int] = field(default_factory=dict)  # that keep Ollama's model as it is loaded
    model: ModelInfo | None = None
    given: frozenset[str] = frozenset()  # the names of the axes whose values the user chose
    effective: Effective | None = None  # once the cell has been loaded
    version: str = ""
    includes: str = ""  # what its figures cover
    same_weights: bool | None = True  # as the model file's; None if they could not be compared
    memory_bytes: int = 0  # while it is loaded
    samples: list[Sample] = field(default_factory=list)
    experiment: Experiment = FIXED_ROUNDS  # in which the samples were taken, which sets the width of their intervals
    depth_s: float | None = None  # that reading the tokens of the depth took
    error: str | None = None

    @property
    def is_peer(self) -> bool:
        """Whether an outside program runs this cell."""
        return self.engine in PEERS

    @property
    def speed(self) -> float:
        """The mean speed of the runs, or 0 if none has finished."""
        return mean(sample.speed for sample in self.samples) or 0.0

    def value(self, axis: Axis) -> Value:
        """Returns the value that was asked for on an axis."""
        if axis.place == "flags":
            return self.flags.get(axis.flag)
        if axis is MODEL:
            return self.request.model
        holders = {"cell": self, "settings": self.request.settings, "load": self.request.load}
        value: Value = getattr(holders[axis.place], axis.name)
        return value

    def was_given(self, axis: Axis) -> bool:
        """Says whether the user chose this cell's value on an axis, as against llmtop's default."""
        return axis.name in self.given and self.value(axis) != axis.unset

    def shown(self, axis: Axis) -> str:
        """Returns the value on an axis as text, which is empty if the cell has none."""
        return axis.show(self.value(axis))

    def count(self, axis: Axis) -> int:
        """Returns the value on an axis of whole numbers, or 0 if the cell has none."""
        return int(self.shown(axis) or 0)

    def label(self, axes: Iterable[Axis]) -> str:
        """Returns the values on some axes as a command line has them, such as `model.gguf --threads 2`."""
        return label_of({axis: self.shown(axis) for axis in axes})

    def peer_options(self) -> dict[str, Value]:
        """Returns the settings that the user gave, as the cell's outside program spells them."""
        options: dict[str, Value] = {}
        for axis in AXES:
            if axis.place == "settings" and self.was_given(axis):
                options |= axis.options(self.engine, self.value(axis))
        return options


def by_rounds(a: Cell, b: Cell) -> TimeRatio | None:
    """Returns B's time ÷ A's with each round as one pair, or None if no round has both."""
    return a.experiment.ratio((sample.speed for sample in a.samples), (sample.speed for sample in b.samples))


def axes_of(cells: Sequence[Cell]) -> list[Axis]:
    """Returns the axes of the table, and then those that these cells carry besides."""
    flags = dict.fromkeys(flag for cell in cells for flag in cell.flags)
    return [*AXES, *map(flag_axis, flags)]


def varying(cells: Sequence[Cell]) -> list[Axis]:
    """Returns the axes on which these cells differ."""
    return [axis for axis in axes_of(cells) if len({cell.shown(axis) for cell in cells}) > 1]


class CellRunner(Protocol):
    """Measures one cell. Making a runner loads and warms up the model, and its failures are LlmtopErrors."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float) -> None: ...

    def run(self) -> Sample:
        """Runs the cell's load once."""

    def close(self) -> None:
        """Frees the model."""
