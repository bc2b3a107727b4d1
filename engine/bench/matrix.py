"""Runs cells in interleaved rounds, so that drift hits all alike, with no more of them loaded than fit."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from llmtop.engine.bench.axes import LLAMA_BENCH, OLLAMA
from llmtop.engine.bench.cells import Cell, CellRunner
from llmtop.engine.bench.experiment import Experiment, in_random_order
from llmtop.engine.bench.llama_bench import LlamaBench
from llmtop.engine.bench.ollama import Ollama
from llmtop.engine.bench.resident import Resident
from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import DEFAULT_CONTEXT
from llmtop.engine.machine.facts import free_memory
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import footprint
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.summary import describe_model

PEER_RUNNERS: dict[str, type[CellRunner]] = {LLAMA_BENCH: LlamaBench, OLLAMA: Ollama}
PROCESS_BYTES = 300 << 20  # allowed for Python, the libraries and the buffers of one cell
WEIGHT_COPIES = 2  # llama.cpp may copy the weights that it has mapped
SHARE_OF_MEMORY = 0.7  # of what is free at the start, for all loaded cells together
MAX_LOADED = 32  # cells at once, each of which may be a process
SETTLING_SECONDS = 0.05  # for the last cell's threads to fall asleep
SAMPLING_SECONDS = 0.1  # over which the load of other processes is measured


def context_size(cell: Cell) -> int:
    """Returns the positions that a cell's KV cache may have to hold."""
    load = cell.request.load
    used = load.depth + (load.prompt_tokens or 0) + (load.tokens or 0)
    return max(cell.request.settings.context, DEFAULT_CONTEXT, used)


def describe(cells: list[Cell], progress: Progress) -> None:
    """Fetches each model once, and notes in its cells what they take when loaded, or why they cannot run."""
    models = dict.fromkeys(cell.request.model for cell in cells if cell.request.model)
    for model in models:
        cells_of_model = [cell for cell in cells if cell.request.model == model]
        try:
            file = ModelFile(resolve(model, progress))
            info = describe_model(file)
            with_windows = footprint(file)
            without_windows = footprint(file, windowed=False)
        except LlmtopError as error:
            for cell in cells_of_model:
                cell.error = str(error)
            continue
        for cell in cells_of_model:
            cell.model = info
            sizes = without_windows if cell.engine == "numpy" else with_windows
            cell.memory_bytes = WEIGHT_COPIES * info.weight_bytes + sizes.state_at(context_size(cell)) + PROCESS_BYTES


class Bench:
    """Loads, runs and unloads the cells of one benchmark. A cell that fails does not stop the others."""

    def __init__(self, cells: list[Cell], experiment: Experiment, progress: Progress, timeout: float) -> None:
        self.cells = cells
        self.experiment = experiment
        for cell in cells:
            cell.experiment = experiment
        self.progress = progress
        self.timeout = timeout
        self.loaded: dict[Cell, CellRunner] = {}
        self.budget = SHARE_OF_MEMORY * free_memory()  # bytes
        self.idle_loads: list[float] = []  # cores kept busy by others, while no cell ran

    def has_room_for(self, cell: Cell) -> bool:
        """Says whether a cell can be loaded beside those that are loaded now."""
        needed_bytes = cell.memory_bytes + sum(other.memory_bytes for other in self.loaded)
        return len(self.loaded) < MAX_LOADED and needed_bytes <= self.budget

    def unload_newest(self) -> None:
        """Unloads the cell that was loaded last, so that the earlier ones can stay for every round."""
        _, runner = self.loaded.popitem()
        runner.close()

    def runner(self, cell: Cell) -> CellRunner:
        """Returns the runner of a cell, which is loaded first if need be."""
        if cell not in self.loaded:
            while self.loaded and not self.has_room_for(cell):
                self.unload_newest()
            make_runner = PEER_RUNNERS.get(cell.engine, Resident)
            self.loaded[cell] = make_runner(cell, self.progress, self.timeout)
        return self.loaded[cell]

    def sample_system_load(self) -> None:
        """Notes how many cores other processes keep busy."""
        time.sleep(SETTLING_SECONDS)
        percent_by_core = psutil.cpu_percent(SAMPLING_SECONDS, percpu=True)
        self.idle_loads.append(sum(percent_by_core) / 100)

    def run_cell(self, cell: Cell, label: str, *, done: int, total: int) -> None:
        """Adds one sample to a cell, or else its error."""
        try:
            runner = self.runner(cell)
            self.progress(label, done, total)
            cell.samples.append(runner.run())
        except LlmtopError as error:
            cell.error = str(error)
            if cell in self.loaded:
                self.loaded.pop(cell).close()

    def run(self, is_over: Callable[[], bool], seconds: float) -> None:
        """Runs the rounds of the experiment, each with every cell once. The progress bar counts the least rounds."""
        count = len(self.cells)
        least = self.experiment.least_rounds
        for number in self.experiment.rounds(is_over, seconds):
            label = "Benchmarking" if number < least else "Adding rounds to beat the noise"
            self.sample_system_load()
            for place, cell in enumerate(in_random_order(self.cells)):
                if cell.error is None:
                    self.run_cell(cell, label, done=number * count + place, total=max(least, number + 1) * count)

    def close(self) -> None:
        """Unloads every cell, even if Ctrl-C is pressed again meanwhile."""
        while self.loaded:
            with suppress(KeyboardInterrupt):
                self.unload_newest()
