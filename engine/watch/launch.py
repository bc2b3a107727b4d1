"""Starts a program with the probe inside, and a worker that reads the probe."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from llmtop.engine.adapters import of_program, started_by
from llmtop.engine.common.child import Child, Link
from llmtop.engine.common.progress import Progress
from llmtop.engine.probe.build import can_be_preloaded, probe_library
from llmtop.engine.records.writer import check_destination
from llmtop.engine.servers import interrupts
from llmtop.engine.servers.commands import CommandLine, unwrapped
from llmtop.engine.servers.discovery import Server, kind_of
from llmtop.engine.servers.program import Program, find_program, why_no_probe

THREAD_FLAGS = ("-t", "--threads", "LLAMA_ARG_THREADS")
LONGEST_SOCKET_FOLDER = 70  # A socket's path has at most 107 bytes.


class Watched(NamedTuple):
    """A program, and the worker that gives its records."""

    program: Program
    worker: Child


def preload_list(library: Path) -> str:
    """Give the value of LD_PRELOAD. What the user preloads stays first, as a sanitizer or an allocator must."""
    preloaded = re.split(r"[: ]+", os.environ.get("LD_PRELOAD", ""))
    # Of two copies of the probe only the first measures, and that must be this version's.
    others = [path for path in preloaded if path and not Path(path).name.startswith("llmtop-probe")]
    return ":".join([*others, str(library)])


def socket_parent() -> str | None:
    """Give /tmp if the usual temporary folder's path suits no socket or no LD_PRELOAD, and else None."""
    usual = Path(tempfile.gettempdir())
    is_short = len(os.fsencode(usual)) <= LONGEST_SOCKET_FOLDER
    return None if is_short and can_be_preloaded(usual) else "/tmp"


def start_watched(
    command: Sequence[str],
    record: Path | None,
    progress: Progress,
    *,
    has_input: bool,
    step_every: int = 0,
    redact: bool = False,
    shows_prompts: bool = False,
    holds_signals: bool = True,
) -> Watched:
    """Prepare all that takes time or can fail, and only then start the program.

    With `holds_signals`, SIGINT and SIGTERM are held back from then on, and the caller must release them.
    """
    find_program(command[0])
    words, environment = unwrapped(command, os.environ)
    obstacle = why_no_probe(Path(shutil.which(words[0], path=environment.get("PATH")) or words[0]))
    if (adapter := started_by(words)) and adapter.probe_command is None:
        obstacle = f"{adapter.name} has no ggml that the probe can reach, so llmtop shows it from outside."
    if record:
        check_destination(record)
    with ExitStack() as on_failure:
        named = [adapter.word, *words[1:]] if adapter and not of_program(Path(words[0]).name) else words
        command_line = CommandLine.parse(named, environment)
        worker = Child(work, command_line, kind_of(words), obstacle, record, step_every, redact, shows_prompts)
        on_failure.callback(worker.close)
        variables = worker.answer(progress)
        if holds_signals:
            interrupts.hold()  # until the watch is over
            on_failure.callback(interrupts.release)
        with interrupts.deferred():
            program = Program(command, variables, has_input=has_input)
            on_failure.callback(program.stop)
        on_failure.pop_all()
    worker.send(program.pid)
    return Watched(program, worker)


def measure_peaks_beforehand(command: CommandLine, progress: Progress) -> None:
    """Measure the peaks for the threads that the program will likely use. This is never done once it runs."""
    from llmtop.engine.machine.facts import default_threads
    from llmtop.engine.meters.peaks import peaks_for

    asked = (command.value(*THREAD_FLAGS) or "").split(",")
    counts = {int(word) for word in asked if word.isdecimal() and 0 < int(word) <= (os.cpu_count() or 1)}
    for threads in sorted(counts or {default_threads()}):
        peaks_for(threads, progress)


def work(
    link: Link,
    command: CommandLine,
    kind: str | None,
    obstacle: str | None,
    record: Path | None,
    step_every: int,
    redact: bool,
    shows_prompts: bool,
) -> None:
    """This runs in the worker. It sends the program's variables, and gets its pid back."""
    from llmtop.engine.probe.ring import SOCKET_VARIABLE, Doorbell
    from llmtop.engine.servers.contact import Contact
    from llmtop.engine.servers.polling import Numbering
    from llmtop.engine.stream.worker import serve
    from llmtop.engine.watch.producer import ServerProducer, Subject

    def start_and_watch(variables: dict[str, str], doorbell: Doorbell | None) -> None:
        """Have the app start the program with these variables, and give its records until the watch ends."""
        numbering = Numbering(time.monotonic_ns())
        link.send(variables)
        contact = Contact(Server(kind, link.receive(), None))
        notes = [obstacle] if obstacle else []
        subject = Subject(
            contact,
            command,
            is_probed=not obstacle,
            notes=notes,
            doorbell=doorbell,
            was_started=True,
            step_every=step_every,
            shows_prompts=shows_prompts,
        )
        serve(link, ServerProducer(subject, numbering, link.progress), record, redact=redact)

    if obstacle:
        start_and_watch({}, None)
        return
    library = probe_library(link.progress)
    measure_peaks_beforehand(command, link.progress)
    with tempfile.TemporaryDirectory(prefix="llmtop-", dir=socket_parent()) as folder:
        doorbell = Doorbell(Path(folder) / "socket")
        if not can_be_preloaded(library):
            alias = Path(folder) / library.name
            alias.symlink_to(library)
            library = alias
        start_and_watch({"LD_PRELOAD": preload_list(library), SOCKET_VARIABLE: str(doorbell.path)}, doorbell)
