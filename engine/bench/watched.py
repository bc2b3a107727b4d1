"""Watches a server while llmtop itself sends it a load, to learn why it takes its time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.common.progress import Progress
from llmtop.engine.probe.build import can_be_preloaded, probe_library
from llmtop.engine.servers.program import find_program, why_no_probe
from llmtop.engine.session import Session
from llmtop.engine.watch.attach import AttachSpec, start_attached
from llmtop.engine.watch.launch import preload_list

SECONDS_FOR_FIRST_RECORD = 10.0


def probe_variables(program: str, progress: Progress) -> dict[str, str]:
    """Give what puts the probe into a trial. Where that cannot be done, the trial is profiled from outside."""
    with suppress(LlmtopError):
        if not why_no_probe(find_program(program)) and can_be_preloaded(library := probe_library(progress)):
            return {"LD_PRELOAD": preload_list(library)}
    return {}


@contextmanager
def watched(spec: AttachSpec) -> Iterator[Session]:
    """Watch a server as `llmtop attach` does. If that fails, the session has no header, and the load goes on."""
    with closing(Session(start_attached(spec), seconds=SECONDS_FOR_FIRST_RECORD)) as session:
        session.follow(lambda: session.records)
        yield session
        session.finish()
