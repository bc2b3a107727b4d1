"""A whole stream of records, in memory."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.records.sums import Earlier

Record = Step | ModelLoaded | Request | Reading


@dataclass
class Recording:
    """A header and its records, sorted by kind. A recording of llmtop's own loop has only steps."""

    header: Header
    steps: list[Step]
    warnings: list[str] = field(default_factory=list)
    models: list[ModelLoaded] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    earlier: Earlier = field(default_factory=Earlier)  # of a long watch; a file holds every record

    def add(self, record: Record) -> None:
        """Append a record to the list of its kind."""
        match record:
            case Step():
                self.steps.append(record)
            case ModelLoaded():
                self.models = [loaded for loaded in self.models if loaded.id != record.id]  # The later record stands.
                self.models.append(record)
            case Request():
                self.requests.append(record)
            case Reading():
                self.readings.append(record)

    def records(self) -> Iterator[Record]:
        """Give the models, and then all other records in the order of time."""
        yield from self.models
        timed: list[Iterable[Record]] = [self.steps, self.requests, self.readings]
        yield from heapq.merge(*timed, key=lambda record: record.at_ns)

    def header_of(self, model: int) -> Header:
        """Give the header that a model's first step is read with."""
        for loaded in reversed(self.models):
            if loaded.id == model:
                return self.header.of_model(loaded)
        return self.header

    def main_model(self) -> int:
        """Give the id of the model that stands for the recording: of the main models, the one that worked most."""
        work = Counter(step.model for step in self.steps)
        for sums in self.earlier.passes:
            work[sums.model] += sums.passes
        work = work or Counter(request.model for request in self.requests)
        candidates = [loaded.id for loaded in self.models if loaded.role == "main"] or list(work)
        return max(reversed(candidates), key=lambda model: work[model], default=0)

    def stretches(self, model: int | None = None) -> Iterator[tuple[Header, list[Step]]]:
        """Give one model's steps, cut wherever its settings change. The default is the main model."""
        if model is None:
            model = self.main_model()
        header = self.header_of(model)
        stretch: list[Step] = []
        for step in self.steps:
            if step.model != model:
                continue
            if step.changes and step.changes.settings and stretch:
                yield header, stretch
                stretch = []
            header = header.after(step)
            stretch.append(step)
        yield header, stretch
