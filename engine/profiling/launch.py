"""Starts llmtop's own loop in a worker, from a process that need not load the engine itself."""

from collections.abc import Callable

from engine.child import Child, Link, Status
from engine.profiling.spec import RunSpec
from engine.progress import Progress
from engine.records.header import Header
from engine.records.recording import Recording
from engine.records.steps import Step
from engine.records.writer import check_destination
from engine.stream.messages import Notice


def start_worker(spec: RunSpec) -> Child:
    """Start the worker. It loads the model while the caller goes on."""
    if spec.record:
        check_destination(spec.record)
    return Child(work, spec)


def work(link: Link, spec: RunSpec) -> None:
    """This runs in the worker, which alone imports the engine."""
    from engine.profiling.producer import LoopProducer
    from engine.stream.worker import Worker

    Worker(link, LoopProducer(spec, link.progress), interactive=spec.interactive).work(spec.record)


def measure(spec: RunSpec, progress: Progress, warn: Callable[[str], None]) -> Recording:
    """Run a model to the end of its load."""
    steps: list[Step] = []
    decoded = 0
    total = (spec.load.tokens or 0) * (spec.load.runs or 0)
    with start_worker(spec) as worker:
        for message in worker.messages():
            match message:
                case Step():
                    steps.append(message)
                    if message.phase == "decode":
                        decoded += 1
                    progress("Measuring", decoded, total)
                case Header():
                    header = message
                case Status():
                    progress(*message)
                case Notice(text):
                    warn(text)
    return Recording(header, steps)
