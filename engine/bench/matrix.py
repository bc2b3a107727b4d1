"""Runs cells in interleaved rounds, so that drift hits all alike, with no more of them loaded than fit."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from engine.bench.cells import Cell, Runner
from engine.bench.llama_bench import LlamaBench
from engine.bench.ollama import Ollama
from engine.bench.resident import Resident
from engine.errors import LlmtopError
from engine.machine import free_memory
from engine.model.file import ModelFile
from engine.model.footprint import footprint
from engine.model.sources import resolve
from engine.model.summary import describe_model
from engine.progress import Progress

PEERS: dict[str, type[Runner]] = {"llama-bench": LlamaBench, "ollama": Ollama}
PROCESS_BYTES = 300 << 20
SHARE_OF_MEMORY = 0.7
MAX_LOADED = 32
QUIET_SECONDS = 0.1


@contextmanager
def failing_alone(cell: Cell) -> Iterator[None]:
    try:
        yield
    except LlmtopError as error:
        cell.error = str(error)


def describe(cells: list[Cell], progress: Progress) -> None:
    """Fetches each model once, and counts what each cell takes when loaded. llama.cpp may copy its weights."""
    for model in dict.fromkeys(cell.request.model for cell in cells if cell.request.model):
        try:
            file = ModelFile(resolve(model, progress))
            info = describe_model(file)
            sizes = footprint(file)
            problem = None
        except LlmtopError as error:
            problem = str(error)
        for cell in (cell for cell in cells if cell.request.model == model):
            load, cell.error = cell.request.load, problem
            if problem is None:
                positions = max(
                    cell.request.settings.context, 4096, load.depth + (load.prompt_tokens or 0) + (load.tokens or 0)
                )
                cell.model = info
                cell.memory_bytes = 2 * info.weight_bytes + sizes.state_at(positions) + PROCESS_BYTES


class Bench:
    def __init__(self, cells: list[Cell], progress: Progress, timeout: float) -> None:
        self.cells = cells
        self.progress = progress
        self.timeout = timeout
        self.loaded: dict[Cell, Runner] = {}
        self.budget = SHARE_OF_MEMORY * free_memory()
        self.idle_loads: list[float] = []  # cores kept busy by others, while no cell ran

    def runner(self, cell: Cell) -> Runner:
        if cell not in self.loaded:
            while self.loaded and (
                len(self.loaded) >= MAX_LOADED or sum(each.memory_bytes for each in (*self.loaded, cell)) > self.budget
            ):
                self.loaded.popitem()[1].close()  # the newest goes, so that the others stay for every round
            self.loaded[cell] = PEERS.get(cell.engine, Resident)(cell, self.progress, self.timeout)
        return self.loaded[cell]

    def listen_to_the_machine(self) -> None:
        time.sleep(QUIET_SECONDS / 2)
        self.idle_loads.append(sum(psutil.cpu_percent(QUIET_SECONDS, percpu=True)) / 100)

    def run(self, runs: int) -> None:
        for done in range(runs):
            self.listen_to_the_machine()
            for number, cell in enumerate(random.sample(self.cells, len(self.cells))):
                with failing_alone(cell):
                    if cell.error is None:
                        runner = self.runner(cell)
                        self.progress("Benchmarking", done * len(self.cells) + number, runs * len(self.cells))
                        cell.samples.append(runner.run())
                if cell.error and cell in self.loaded:
                    self.loaded.pop(cell).close()

    def close(self) -> None:
        while self.loaded:
            with suppress(KeyboardInterrupt):
                self.loaded.popitem()[1].close()
