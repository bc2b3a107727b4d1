"""Polls one llama-server, without ever waking it."""

import logging
import time
from typing import Literal, NamedTuple

import httpx
from msgspec import Struct, field

from engine.errors import InputError
from engine.records.header import ModelLoaded
from engine.records.readings import ServerCounters
from engine.records.recording import Record
from engine.records.requests import Request
from engine.servers.commands import CommandLine
from engine.servers.http import Answer, Client, KeyNeeded, Unanswered
from engine.servers.metrics import CounterGrowth, Scrape, parse_metrics
from engine.servers.models import OutsideModel
from engine.servers.polling import InFlight, Numbering
from engine.servers.slots import MOST_SLOTS, Slot, Slots

logger = logging.getLogger(__name__)

SLEEP_FLAGS = ("--sleep-idle-seconds", "LLAMA_ARG_SLEEP_IDLE_SECONDS")
State = Literal["loading", "sleeping", "unanswering", "gone", "locked"]
SECONDS_FOR_A_BASELINE = 0.5
SECONDS_BETWEEN_REFUSALS = 5.0  # Each one writes a line to the server's log.


class Defaults(Struct):
    """The part of /props that gives the settings with which a slot starts."""

    n_ctx: int = 0  # of one slot


class Props(Struct):
    """The answer of /props, which never wakes a server."""

    build_info: str
    role: str = ""  # "router" for a server that starts others
    model_path: str = ""
    total_slots: int = 0
    default_generation_settings: Defaults = field(default_factory=Defaults)
    is_sleeping: bool | None = None  # None in builds that cannot sleep
    endpoint_slots: bool | None = None
    endpoint_metrics: bool | None = None


class Poll(NamedTuple):
    """What one round of questions gave."""

    at_ns: int
    state: State | None = None
    props: Props | None = None
    slots: list[Slot] | None = None
    scrape: Scrape | None = None


def says_loading(answer: Answer) -> bool:
    """A proxy gives the same status for a server that it cannot reach, so the text counts too."""
    return answer.status == httpx.codes.SERVICE_UNAVAILABLE and b"Loading model" in answer.body


class LlamaPoller:
    """/slots and /metrics wake a sleeping server and keep an idle one awake. So they are read only while it works."""

    def __init__(
        self, client: Client, pid: int | None, command: CommandLine, numbering: Numbering, *, is_new: bool
    ) -> None:
        """`is_new` says that the server began after llmtop did, so that all it counts was done under our eyes."""
        self.client = client
        self.pid = pid
        self.command = command
        self.numbering = numbering
        self.query = ""  # that a router needs in order to pass a question on
        self.is_probed = False  # The probe tells of the model and the requests then, and only the queue is polled.
        self.in_flight: InFlight[Poll] = InFlight()
        self.growth = CounterGrowth("llama-server", starts_from_zero=is_new)
        self.state: State | None = None
        self.props: Props | None = None
        self.model: OutsideModel | None = None
        self.loaded: ModelLoaded | None = None
        self.slots: Slots | None = None
        self.scrape: Scrape | None = None
        self.has_slots = True  # until the server says otherwise
        self.has_metrics = True
        self.has_baseline = False
        self.asked_at = 0.0
        self.work_is_unseen = False  # The process has worked since the latest poll began.

    @property
    def may_sleep(self) -> bool:
        """A router's preset or another user's variable can set the flag unseen, so any idle server may be asleep."""
        can_sleep = self.props is None or self.props.is_sleeping is not None
        return can_sleep and (not self.running or self.pid is None or self.command.value(*SLEEP_FLAGS) is not None)

    @property
    def is_due(self) -> bool:
        """Whether there is a reason to ask. An idle server whose counters are known is left alone."""
        if self.state == "locked":  # With the probe inside, the polls add too little to try again.
            return not self.is_probed and time.monotonic() > self.asked_at + SECONDS_BETWEEN_REFUSALS
        is_away = self.state in ("loading", "unanswering", "gone")
        return self.work_is_unseen or bool(self.running) or not self.has_baseline or is_away

    @property
    def running(self) -> int | None:
        """The number of requests that are being served, by /slots or else by /metrics."""
        if self.slots and self.slots.running is not None:
            return self.slots.running
        return self.scrape.running if self.scrape else None

    def ask(self) -> Poll:
        """Do one round of questions, and turn a failure into a state. This runs on the poll's own thread."""
        try:
            return self.ask_endpoints()
        except KeyNeeded:
            return Poll(self.numbering.now_ns(), "locked")
        except Unanswered:
            return Poll(self.numbering.now_ns(), "unanswering")
        except InputError as error:
            logger.info("%s", error)
            return Poll(self.numbering.now_ns(), "gone")

    def ask_endpoints(self) -> Poll:
        """Ask /props if the server's state is in doubt, and then /slots and /metrics if it is awake."""
        props = None
        if self.props is None or self.may_sleep or self.state:
            answer = self.client.get("/props" + self.query)
            props = answer.json(Props)
            if props is None:
                return Poll(self.numbering.now_ns(), "loading" if says_loading(answer) else "gone")
            if props.is_sleeping:
                return Poll(self.numbering.now_ns(), "sleeping", props)
            self.has_slots = props.endpoint_slots is not False and not self.is_probed
            self.has_metrics = props.endpoint_metrics is not False
            # The model is told first, since a long batch can hold up the rest. A router has nothing more.
            if self.props is None or props.role == "router":
                return Poll(self.numbering.now_ns(), props=props)
        slots = self.ask_slots() if self.has_slots else None
        at_ns = self.numbering.now_ns()
        scrape = self.ask_metrics() if self.has_metrics else None
        return Poll(at_ns, props=props, slots=slots, scrape=scrape)

    def ask_slots(self) -> list[Slot] | None:
        answer = self.client.get("/slots" + self.query)
        self.has_slots = answer.status != httpx.codes.NOT_IMPLEMENTED
        return answer.json(list[Slot])

    def ask_metrics(self) -> Scrape | None:
        answer = self.client.get("/metrics" + self.query)
        self.has_metrics = answer.status != httpx.codes.NOT_IMPLEMENTED
        return parse_metrics(answer.body, "llama-server") if answer.status == httpx.codes.OK else None

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        self.work_is_unseen = self.work_is_unseen or is_at_work
        was_unknown = self.props is None
        records = self.ask_if_due(seconds)
        if was_unknown and self.props and self.state is None:
            self.has_baseline = False  # That answer held only the model.
            records += self.ask_if_due(min(seconds, SECONDS_FOR_A_BASELINE))
        return records

    def ask_if_due(self, seconds: float) -> list[Record]:
        """Begin a poll if one is due, and give the records of any that ends within some seconds."""
        if self.is_due and self.in_flight.future is None:
            self.asked_at = time.monotonic()
            self.work_is_unseen = False
            self.in_flight.begin(self.ask)
        poll = self.in_flight.result(seconds)
        return self.take(poll) if poll else []

    def take(self, poll: Poll) -> list[Record]:
        """Act on a finished poll, and give the records that follow from it."""
        self.state = poll.state
        if poll.state == "unanswering":  # Its requests go on.
            return []
        records: list[Record] = []
        if poll.state:
            records += self.take_pause(poll.state)
        if poll.props:
            is_another = self.props is None or poll.props.model_path != self.props.model_path
            self.props = poll.props
            if is_another and not self.is_probed and poll.props.role != "router":
                records.append(self.announce(poll.props, poll.at_ns))
        if poll.state is None:
            records += self.take_work(poll)
        return records

    def take_pause(self, state: State) -> list[Request]:
        """End the requests of a server that does not serve now, or whose work can no longer be seen."""
        self.scrape = None
        if state == "sleeping":
            self.has_baseline = True
        if state == "loading":  # A server's counters begin when it has loaded.
            self.growth.restart()
        return self.slots.end_all() if self.slots else []

    def take_work(self, poll: Poll) -> list[Request]:
        """Count what /metrics and /slots show, and give the requests that changed."""
        self.has_baseline = True
        prompts_before = self.growth.grown.get("prompt_tokens", 0)
        if poll.scrape:
            self.scrape = poll.scrape
            self.growth.add(poll.scrape.counters)
        if poll.slots is None or self.slots is None:
            return []
        prompt_tokens = round(self.growth.grown.get("prompt_tokens", 0) - prompts_before)
        return self.slots.add(poll.slots, poll.at_ns, prompt_tokens)

    def announce(self, props: Props, at_ns: int) -> ModelLoaded:
        """Begin to follow the model that /props names, and make its record."""
        self.model = OutsideModel(self.pid, self.command, props.model_path, props.default_generation_settings.n_ctx)
        self.loaded = self.model.loaded(next(self.numbering.models), at_ns, props.build_info)
        self.slots = Slots(self.loaded.id, self.numbering.requests, self.model.token_bytes)
        return self.loaded

    def counters(self) -> ServerCounters:
        """Give the server's state, and its work since the last call."""
        counters = ServerCounters(running=self.running, counted=self.growth.take())
        if self.in_flight.is_overdue:
            counters.state = "unanswering"
        elif self.state != "locked":  # A missing key says nothing of the server's own state.
            counters.state = self.state
        if self.scrape:
            counters.queued = self.scrape.queued
        if self.props and self.props.total_slots > 0:
            counters.slots = min(self.props.total_slots, MOST_SLOTS)
        if self.slots:
            counters.progress = self.slots.take_progress()
        return counters

    def close(self) -> list[Record]:
        self.in_flight.close()
        return list(self.slots.end_all()) if self.slots else []
