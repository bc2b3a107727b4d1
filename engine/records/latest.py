"""Keeps the latest records of a stream that may go on for days, for a report at its end."""

from collections import defaultdict, deque

from engine.records.header import Header, ModelLoaded
from engine.records.readings import Reading
from engine.records.recording import Forgotten, Record, Recording
from engine.records.requests import Request
from engine.records.steps import SETUP_PHASES, Step

KEPT_STEPS = 10_000  # of each phase, for the main models and for the others
KEPT_REQUESTS = 200_000
KEPT_READINGS = 3600


class LatestRecords:
    """Collects a stream's records. Its memory stops growing once each kind of record has reached its limit."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.models: dict[int, ModelLoaded] = {}
        self.steps: dict[tuple[str, str], deque[Step]] = defaultdict(deque)  # by role and phase
        self.steps_with_changes: list[Step] = []  # Later steps cannot be read without them.
        self.requests: dict[int, Request] = {}
        self.readings: deque[Reading] = deque()
        self.forgotten = Forgotten()

    def add(self, record: Record) -> None:
        """Keep a record, and let the oldest of its kind go if there are too many."""
        match record:
            case Step():
                self.add_step(record)
            case ModelLoaded():
                self.models[record.id] = record
            case Request():
                self.requests[record.id] = record
                if len(self.requests) > KEPT_REQUESTS:
                    del self.requests[next(iter(self.requests))]
            case Reading():
                self.readings.append(record)
                if len(self.readings) > KEPT_READINGS:
                    self.forgotten.dropped += self.readings.popleft().dropped_passes
                    self.forgotten.readings += 1

    def add_step(self, step: Step) -> None:
        """Keep a step. Each role and phase has its own limit, so that decode never pushes the prompts out."""
        if step.changes:
            self.steps_with_changes.append(step)
            return
        loaded = self.models.get(step.model)
        alike = self.steps[loaded.role if loaded else "main", step.phase]
        alike.append(step)
        if len(alike) <= KEPT_STEPS:
            return
        oldest = alike.popleft()
        if oldest.phase not in SETUP_PHASES:
            self.forgotten.passes += 1
            if oldest.stage_ns is not None:
                self.forgotten.attributed += 1

    def recording(self) -> Recording:
        """Give what is kept."""
        steps = self.steps_with_changes + [step for alike in self.steps.values() for step in alike]
        requests = list(self.requests.values())
        if self.forgotten.readings and "steps" not in self.header.provides:
            # All figures of a polled server must cover the same time, since findings divide one by another.
            start_ns = self.readings[0].at_ns - self.readings[0].since_ns
            requests = [request for request in requests if request.at_ns > start_ns]
        return Recording(
            self.header,
            sorted(steps, key=lambda step: step.at_ns),
            models=list(self.models.values()),
            requests=requests,
            readings=list(self.readings),
            forgotten=self.forgotten,
        )
