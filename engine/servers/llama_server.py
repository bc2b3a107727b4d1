"""Polls one llama-server, without waking it, keeping it awake, or spoiling the metrics that others scrape."""

import logging
import time
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import httpx
from msgspec import Struct, field
from msgspec.structs import replace

from llmtop.engine.adapters.llama_server import METRICS
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import ServerCounters
from llmtop.engine.records.recording import Record
from llmtop.engine.records.requests import Request
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.http import Answer, Client, KeyNeeded, Unanswered
from llmtop.engine.servers.metrics import CounterGrowth, Scrape, parse_metrics
from llmtop.engine.servers.models import OutsideModel
from llmtop.engine.servers.polling import InFlight, Numbering
from llmtop.engine.servers.sight import ProbeSight
from llmtop.engine.servers.slots import MOST_SLOTS, Slot, Slots
from llmtop.engine.servers.sockets import count_connections

logger = logging.getLogger(__name__)

SLEEP_FLAGS = ("--sleep-idle-seconds", "LLAMA_ARG_SLEEP_IDLE_SECONDS")
State = Literal["loading", "sleeping", "unanswering", "gone", "locked"]
SECONDS_FOR_A_BASELINE = 0.5
SECONDS_BETWEEN_REFUSALS = 5.0  # Each one writes a line to the server's log.
# A server elsewhere that has been idle for so long is left alone between polls, each time for half as long as it has
# been idle. So it reaches its own limit for sleep, which it does not tell.
IDLE_SECONDS_BEFORE_RESTS = 60.0
RESTING_SHARE = 0.5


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
    is_rest: bool = False  # Only /props was asked, so that the server can fall asleep.


def says_loading(answer: Answer) -> bool:
    """A proxy gives the same status for a server that it cannot reach, so the text counts too."""
    return answer.status == httpx.codes.SERVICE_UNAVAILABLE and b"Loading model" in answer.body


class LlamaPoller:
    """/slots and /metrics wake a sleeping server and keep an idle one awake. So they are read only while it works.

    Each scrape of /metrics also resets the rates that other scrapers read, so it is read only when nothing else tells.
    """

    def __init__(
        self, client: Client, pid: int | None, command: CommandLine, numbering: Numbering, *, is_new: bool
    ) -> None:
        """`is_new` says that the server began after llmtop did, so that all it counts was done under our eyes."""
        self.client = client
        self.pid = pid
        self.command = command
        self.numbering = numbering
        self.query = ""  # that a router needs in order to pass a question on
        self.is_new = is_new
        self.sight: ProbeSight | None = None  # if there is a probe inside
        self.probed_running = 0  # the requests that the probe sees
        self.in_flight: InFlight[Poll] = InFlight()
        self.growth = CounterGrowth(METRICS, starts_from_zero=is_new)
        self.state: State | None = None
        self.props: Props | None = None
        self.model: OutsideModel | None = None
        self.loaded: ModelLoaded | None = None
        self.slots: Slots | None = None
        self.scrape: Scrape | None = None  # of the latest poll, if it had one
        self.has_slots = True  # until the server says otherwise
        self.has_metrics = True
        self.has_baseline = False
        self.asked_at = 0.0
        self.seconds_between_scrapes = 0.0  # If it is set, /metrics is read that often, and for no other reason.
        self.scraped_at: float | None = None
        self.has_unscraped_work = False
        self.work_is_unseen = False  # The process has worked since the latest poll began.
        self.needs_totals = not is_new  # The counters are read at the start, after an outage, and at the end.
        self.is_ending = False
        self.is_resting = False
        self.worked_at = self.slots_read_at = time.monotonic()

    @property
    def is_probed(self) -> bool:
        """Whether the probe tells of the model and the requests, so that the polls give only the queue."""
        return self.sight is not None and not self.sight.is_blind

    @property
    def probe_sees(self) -> bool:
        return self.sight is not None and self.sight.sees

    @property
    def should_rest(self) -> bool:
        """Whether to leave an idle server elsewhere alone. The process of one on this machine shows when it works."""
        can_sleep = self.props is not None and self.props.is_sleeping is not None
        if self.pid is not None or not can_sleep or self.state or self.is_ending:
            return False
        idle_seconds = self.slots_read_at - self.worked_at
        rested_seconds = time.monotonic() - self.slots_read_at
        return idle_seconds >= IDLE_SECONDS_BEFORE_RESTS and rested_seconds < RESTING_SHARE * idle_seconds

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
        if self.seconds_between_scrapes and self.has_metrics and self.has_unscraped_work and self.is_scrape_due:
            return True
        return self.work_is_unseen or bool(self.running) or not self.has_baseline or is_away

    @property
    def is_scrape_due(self) -> bool:
        is_time = self.scraped_at is None or time.monotonic() >= self.scraped_at + self.seconds_between_scrapes
        return is_time and not self.probe_sees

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
        """Ask /props if the server's state is in doubt, and then /slots and perhaps /metrics if it is awake."""
        props = None
        if self.props is None or self.may_sleep or self.state:
            answer = self.client.get("/props" + self.query)
            props = answer.json(Props)
            if props is None:
                return Poll(self.numbering.now_ns(), "loading" if says_loading(answer) else "gone")
            if props.is_sleeping:
                return Poll(self.numbering.now_ns(), "sleeping", props)
            self.has_slots = props.endpoint_slots is not False
            self.has_metrics = props.endpoint_metrics is not False
            # The model is told first, since a long batch can hold up the rest. A router has nothing more.
            if self.props is None or props.role == "router":
                return Poll(self.numbering.now_ns(), props=props)
        if self.should_rest:
            return Poll(self.numbering.now_ns(), props=props, is_rest=True)
        slots = self.ask_slots() if self.has_slots and not self.probe_sees else None
        at_ns = self.numbering.now_ns()
        scrape = self.ask_metrics() if self.has_metrics and self.needs_scrape(slots) else None
        return Poll(at_ns, props=props, slots=slots, scrape=scrape)

    def needs_scrape(self, slots: list[Slot] | None) -> bool:
        """Tell whether only /metrics can tell: the totals, a queue behind full slots, or all if /slots is off."""
        if self.seconds_between_scrapes:
            return self.is_scrape_due and (self.has_unscraped_work or self.needs_totals or slots is None)
        if self.probe_sees:
            return self.may_have_queue(self.probed_running, self.props.total_slots if self.props else 0)
        if slots is None or self.needs_totals or self.is_ending:
            return True
        return self.may_have_queue(len([slot for slot in slots if slot.is_processing]), len(slots))

    def may_have_queue(self, running: int, slots: int) -> bool:
        """A client waits only if every slot is busy, and it then holds a connection of its own."""
        if not running or running < slots:
            return False
        connections = count_connections(self.pid, urlsplit(self.client.url).port or 0) if self.pid else None
        return connections is None or connections > running

    def ask_slots(self) -> list[Slot] | None:
        answer = self.client.get("/slots" + self.query)
        self.has_slots = answer.status != httpx.codes.NOT_IMPLEMENTED
        return answer.json(list[Slot])

    def ask_metrics(self) -> Scrape | None:
        answer = self.client.get("/metrics" + self.query)
        self.has_metrics = answer.status != httpx.codes.NOT_IMPLEMENTED
        return parse_metrics(answer.body, METRICS) if answer.status == httpx.codes.OK else None

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        self.work_is_unseen = self.work_is_unseen or is_at_work
        was_unknown = self.props is None
        records = self.ask_if_due(seconds)
        if was_unknown and self.props and self.state is None:
            self.has_baseline = False  # That answer held only the model.
            records += self.ask_if_due(min(seconds, SECONDS_FOR_A_BASELINE))
        return records

    def finish(self, seconds: float) -> list[Record]:
        """Take the answer that is under way, which may lack the last tokens, and then ask once more."""
        poll = self.in_flight.result(seconds)
        records = self.take(poll) if poll else []
        self.is_ending = True
        return records + self.poll(is_at_work=True, seconds=seconds)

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
        self.is_resting = poll.is_rest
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
        if poll.state == "sleeping" and self.slots:
            self.slots.begin_empty()
        if poll.state is None and not poll.is_rest:
            records += self.take_work(poll)
        return records

    def take_pause(self, state: State) -> list[Request]:
        """End the requests of a server that does not serve now, or whose work can no longer be seen."""
        self.scrape = None
        self.worked_at = time.monotonic()
        if state == "gone":  # It may come back with new counters.
            self.needs_totals = True
        if state == "sleeping":
            self.has_baseline = True
        if state == "loading":  # A server's counters begin when it has loaded.
            self.growth.restart()
            self.is_new = True
        return self.slots.end_all() if self.slots else []

    def take_work(self, poll: Poll) -> list[Request]:
        """Count what /metrics and /slots show, and give the requests that changed."""
        self.has_baseline = True
        before = dict(self.growth.grown)
        follows_a_scrape = self.scrape is not None
        self.scrape = poll.scrape
        if poll.scrape:
            self.needs_totals = self.has_unscraped_work = False
            self.scraped_at = time.monotonic()
            self.growth.add(poll.scrape.counters)
        grown = {name: round(total - before.get(name, 0)) for name, total in self.growth.grown.items()}
        changed = []
        if self.sight and self.is_probed:
            if poll.slots:
                self.sight.take_slots(poll.slots, poll.at_ns)
            self.sight.has_had_work |= bool(grown.get("generated_tokens"))
        elif poll.slots is not None and self.slots:
            prompt_tokens = grown.get("prompt_tokens", 0) if follows_a_scrape else 0  # or they may be of many prompts
            changed = self.slots.add(poll.slots, poll.at_ns, prompt_tokens)
        self.slots_read_at = time.monotonic()
        self.has_unscraped_work = self.has_unscraped_work or bool(self.running or (changed and not poll.scrape))
        if changed or self.running or any(grown.values()):
            self.worked_at = self.slots_read_at
        return changed

    def hear_from_probe(self, *, has_seen_a_pass: bool, running: int) -> list[Record]:
        """Take over from a probe that has missed the work which the polls saw, and hand back if it sees after all."""
        if self.sight is None:
            return []
        self.probed_running = running
        was_blind = self.sight.is_blind
        self.sight.judge(has_seen_a_pass=has_seen_a_pass)
        if self.sight.is_blind and not was_blind and self.props:
            records: list[Record] = [self.announce(self.props, self.numbering.now_ns())]
            if self.slots and self.sight.first and self.sight.latest:
                records += self.slots.add(*self.sight.first) + self.slots.add(*self.sight.latest)
            return records
        if was_blind and not self.sight.is_blind and self.slots:
            ended = self.slots.end_all()
            self.slots = None
            return list(ended)
        return []

    def announce(self, props: Props, at_ns: int) -> ModelLoaded:
        """Begin to follow the model that /props names, and make its record."""
        self.model = OutsideModel(self.pid, self.command, props.model_path, props.default_generation_settings.n_ctx)
        loaded = self.model.loaded(next(self.numbering.models), at_ns, props.build_info)
        self.loaded = replace(loaded, is_polled=self.sight is not None)
        self.slots = Slots(self.loaded.id, self.numbering.requests, self.model.token_bytes)
        if self.is_new:
            self.slots.begin_empty()
        return self.loaded

    def counters(self) -> ServerCounters:
        """Give the server's state, and its work since the last call."""
        counters = ServerCounters(running=None if self.is_resting else self.running, counted=self.growth.take())
        if self.in_flight.is_overdue:
            counters.state = "unanswering"
        elif self.state != "locked":  # A missing key says nothing of the server's own state.
            counters.state = self.state
        if self.scrape:
            counters.queued = self.scrape.queued
        elif self.has_metrics and self.has_baseline and not self.state and not self.is_resting:
            is_full = self.props is not None and (self.running or 0) >= self.props.total_slots
            counters.queued = None if self.seconds_between_scrapes and is_full else 0  # or it would have been scraped
        if self.props and self.props.total_slots > 0:
            counters.slots = min(self.props.total_slots, MOST_SLOTS)
        if self.slots:
            counters.progress = self.slots.take_progress()
        return counters

    def close(self) -> list[Record]:
        self.in_flight.close()
        return list(self.slots.end_all()) if self.slots else []
