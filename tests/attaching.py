"""Watches servers as `llmtop attach` does, but in this process and one round at a time."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress

from llmtop.engine.analysis.polled import total_counted
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.progress import silent
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.stream.messages import Finish
from llmtop.engine.watch.attach import subject_for
from llmtop.engine.watch.producer import ServerProducer
from tests.probing import NO_BYTES
from tests.programs import LOOPBACK

PATIENCE_SECONDS = 30  # only a failing test waits this long
ROUND_SECONDS = 0.25


class Watching:
    """A producer, and all that it has given."""

    def __init__(self, target, key=None):
        self.subject = subject_for(str(target), key)
        self.producer = ServerProducer(self.subject, Numbering(time.monotonic_ns()), silent)
        self.records = list(self.producer.produce())

    def of_type(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    @property
    def notes(self):
        return "\n".join(self.subject.notes)

    @property
    def models(self):
        return self.of_type(ModelLoaded)

    @property
    def requests(self):
        return self.of_type(Request)

    @property
    def readings(self):
        return self.of_type(Reading)

    @property
    def states(self):
        return [reading.server.state for reading in self.readings]

    @property
    def counted(self):
        return total_counted(self.readings)

    @property
    def report(self):
        recording = Recording(self.producer.header, [])
        for record in self.records:
            recording.add(record)
        return build_report(recording)

    def until(self, is_reached):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_reached():
            assert time.monotonic() < deadline, self.readings[-1]
            time.sleep(ROUND_SECONDS)
            self.records += self.producer.produce()

    def until_state(self, state):
        before = len(self.readings)
        self.until(lambda: state in self.states[before:])

    def for_readings(self, count):
        wanted = len(self.readings) + count
        self.until(lambda: len(self.readings) >= wanted)

    def finish(self):
        self.producer.obey(Finish())
        self.records += self.producer.produce()
        return self


def complete(server, tokens, prompt=(5, 6, 7, 8), headers=None, **options):
    """Has llama-server generate so many tokens, and returns its timings."""
    body = {"prompt": list(prompt), "n_predict": tokens, "ignore_eos": True, "logit_bias": NO_BYTES}
    return server.json("/completion", body | options, headers)["timings"]


def reply(body, status=200, headers=""):
    """Returns the bytes of an HTTP answer."""
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode() + body


@contextmanager
def listener(answer):
    """Yields a loopback URL. `answer(request_line)` gives the bytes to send, or an iterator over pieces of them."""
    has_ended = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                pieces = answer(self.request.recv(1 << 16).decode().partition(" HTTP/")[0])
                for piece in [pieces] if isinstance(pieces, bytes) else pieces:
                    if has_ended.is_set():
                        return
                    self.request.sendall(piece)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_address[1]}"
        finally:
            has_ended.set()
            server.shutdown()
