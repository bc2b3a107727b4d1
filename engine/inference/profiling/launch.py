"""Starts llmtop's own loop in a worker, from a process that need not load the engine itself.

The worker should start as early as it can, so nothing that needs numpy is imported before it has.
"""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from llmtop.engine.common.child import Child, Link, Status
from llmtop.engine.common.garbage import collecting_rarely
from llmtop.engine.common.progress import Progress
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.session import Session
from llmtop.engine.stream.messages import Notice

if TYPE_CHECKING:
    from llmtop.engine.records.recording import Recording


def start_worker(spec: RunSpec) -> Child:
    """Start the worker. It loads the model while the caller goes on."""
    if spec.record:
        from llmtop.engine.records.writer import check_destination

        check_destination(spec.record)
    return Child(work, spec)


def work(link: Link, spec: RunSpec) -> None:
    """Load the model and produce its records. This runs in the worker, which alone imports the engine."""
    with collecting_rarely():
        from llmtop.engine.inference.profiling.producer import LoopProducer
        from llmtop.engine.stream.worker import Worker

        producer = LoopProducer(spec, link.progress)
    Worker(link, producer, interactive=spec.interactive, redact=spec.redact).work(spec.record)


def measure(spec: RunSpec, progress: Progress, warn: Callable[[str], None]) -> "Recording":
    """Run a model to the end of its load."""
    decoded = 0
    total = (spec.load.tokens or 0) * (spec.load.runs or 0)

    def tell(message: object) -> None:
        nonlocal decoded
        if isinstance(message, Status):
            progress(*message)
        elif isinstance(message, Notice):
            warn(message.text)
        elif isinstance(message, Step):
            decoded += message.phase == "decode"
            progress("Measuring", decoded, total)

    with closing(Session(start_worker(spec))) as session:
        from llmtop.engine.records.steps import Step

        session.on_message = tell
        session.follow()
        session.listener.join()  # The worker closes its recording before it returns.
    if session.error:
        raise session.error
    return session.recording()
