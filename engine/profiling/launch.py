"""Starts a worker from a process that need not load the engine itself."""

from collections.abc import Callable

from engine.child import Child, Link, Status
from engine.profiling.messages import Notice, RunSpec
from engine.progress import Progress
from engine.records.recording import check_destination
from engine.records.steps import Header, Recording, Step


def start_worker(request: RunSpec) -> Child:
    if request.record:
        check_destination(request.record)
    return Child(work, request)


def work(link: Link, request: RunSpec) -> None:
    from engine.profiling.worker import Worker

    Worker(link, request).work()


def measure(request: RunSpec, progress: Progress, warn: Callable[[str], None]) -> Recording:
    """Run a request to its end."""
    steps: list[Step] = []
    decoded = 0
    total = (request.load.tokens or 0) * (request.load.runs or 0)
    with start_worker(request) as worker:
        for message in worker.messages():
            match message:
                case Step():
                    steps.append(message)
                    decoded += message.phase == "decode"
                    progress("Measuring", decoded, total)
                case Header():
                    header = message
                case Status():
                    progress(*message)
                case Notice(text):
                    warn(text)
    return Recording(header, steps)
