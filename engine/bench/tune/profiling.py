"""Profiles the user's own command with the probe, to learn what is worth trying."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.analysis.whole_run import WholeRun
from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.common.progress import Progress
from llmtop.engine.probe.build import can_be_preloaded, probe_library
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.program import find_program, why_no_probe
from llmtop.engine.stream.messages import Finish, Finished
from llmtop.engine.watch.attach import AttachSpec, start_attached
from llmtop.engine.watch.launch import preload_list

SECONDS_FOR_FIRST_RECORD = 10.0
SECONDS_FOR_LAST_RECORDS = 5.0


def probe_variables(program: str, progress: Progress) -> dict[str, str]:
    """Give what puts the probe into a trial. Where that cannot be done, the trial is profiled from outside."""
    with suppress(LlmtopError):
        if not why_no_probe(find_program(program)) and can_be_preloaded(library := probe_library(progress)):
            return {"LD_PRELOAD": preload_list(library)}
    return {}


class Profile:
    """The records of a trial's server, once the `with` block of `profiled` has ended."""

    def __init__(self) -> None:
        self.latest: WholeRun | None = None

    def report(self) -> Report | None:
        """Give the report, or None if the server could not be watched."""
        return build_report(self.latest.recording()) if self.latest else None


@contextmanager
def profiled(url: str) -> Iterator[Profile]:
    """Watch a server as `llmtop attach` does. If that fails, the search only has less to go by."""
    profile = Profile()
    has_begun = threading.Event()

    def listen() -> None:
        """Collect the worker's records until it finishes or fails."""
        with suppress(LlmtopError):
            for message in worker.messages():
                if isinstance(message, Header):
                    profile.latest = WholeRun(message)
                elif profile.latest and isinstance(message, Step | ModelLoaded | Request | Reading):
                    profile.latest.add(message)
                    has_begun.set()
                elif isinstance(message, Finished):
                    break
        has_begun.set()

    with start_attached(AttachSpec(url)) as worker:
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        has_begun.wait(SECONDS_FOR_FIRST_RECORD)
        yield profile
        worker.send(Finish())
        listener.join(SECONDS_FOR_LAST_RECORDS)
