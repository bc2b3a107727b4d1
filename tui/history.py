"""The records that the dashboard remembers, and the moment among them that it looks at."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmtop.engine.analysis.report_format import Report
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import DeviceCounters, Reading
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import SETUP_PHASES, Step
from llmtop.tui.tally import Tally

KEPT_STEPS = 4096
KEPT_REQUESTS = 512
KEPT_READINGS = 600
KEPT_MODELS = 64
MAX_LEAD_STEPS = 256
END_OF_TIME = 1 << 63


class Entry(NamedTuple):
    """A step, with what its panes need to know of the steps before it."""

    step: Step
    header: Header  # of its model, as it stood at this step
    lead: list[Step]  # what came before this stretch of decoding, such as the prefill; its tokens share the list
    prompt: str
    tokens: int  # passes that generated tokens in this run so far


def entry_after(last: Entry, step: Step, header: Header, *, has_new_settings: bool) -> Entry:
    """Make a step's entry from the last one of the same model."""
    decodes = step.phase == "decode"
    is_new_run = last.step.run != step.run
    begins_a_prompt = not decodes and (is_new_run or last.step.phase == "decode")
    lead = [] if begins_a_prompt or has_new_settings else last.lead
    if not decodes and len(lead) < MAX_LEAD_STEPS:
        lead.append(step)
    prompt = step.prompt or ("" if is_new_run else last.prompt)
    tokens = 0 if is_new_run else last.tokens
    if step.generates:
        tokens += 1
    return Entry(step, header, lead, prompt, tokens)


class History:
    """Live, old records are dropped. A replay holds them all, and lets them arrive in time.

    `arrived`, `selected` and `cursor` are places on a timeline. It is made of the steps, or of the readings if the
    producer provides no steps.
    """

    def __init__(self, *, bounded: bool) -> None:
        self.bounded = bounded
        self.header: Header | None = None  # of the stream
        self.models: dict[int, ModelLoaded] = {}
        self.headers: dict[int, Header] = {}  # by model, as of its latest step
        self.latest: dict[int, Entry] = {}  # by model
        self.entries: list[Entry] = []
        self.requests: dict[int, Request] = {}
        self.forgotten = Tally()  # of the requests that were dropped
        self.readings: list[Reading] = []
        self.has_rates = False  # whether a reading has told of a server's tokens
        self.has_device_memory = False  # whether a sensor has told of a device's memory
        self.has_sensors = False  # whether one has told of power, clocks or load
        self.has_stepped = False  # whether a pass was stepped through on a device
        self.counted_tokens = 0  # generated, by a server's own counter
        self.added = 0  # records of any kind, so that a change is cheap to notice
        self.arrived = 0
        self.selected: int | None = None  # None follows the newest place
        self.whole_report: Callable[[], Report] | None = None  # of a replay's recording
        self.chosen_model: int | None = None  # None follows the main model that worked last
        self.totals: dict[int, tuple[int, int]] = {}  # by threads: decoded tokens, and their nanoseconds

    def add(self, record: Record) -> None:
        """Remember a record. The header must have come."""
        assert self.header is not None
        self.added += 1
        match record:
            case Step():
                self.add_step(record)
            case ModelLoaded():
                self.models[record.id] = record
                self.headers[record.id] = self.header.of_model(record)
            case Request():
                self.requests[record.id] = record
            case Reading():
                self.add_reading(record)
        if self.bounded:
            self.drop_old()
            self.arrived = self.length

    def note_sensors(self, devices: list[DeviceCounters]) -> None:
        """Remember which kinds of figure the devices have given, since their panes are offered only then."""
        for device in devices:
            if device.used_bytes is not None:
                self.has_device_memory = True
            if (device.watts, device.joules, device.clock_mhz, device.busy_share) != (None, None, None, None):
                self.has_sensors = True

    def add_reading(self, reading: Reading) -> None:
        self.note_sensors(reading.devices)
        self.readings.append(reading)
        server = reading.server
        if server and (server.counted or server.progress):
            self.has_rates = True
        if server and server.counted:
            self.counted_tokens += server.counted.generated_tokens or 0

    def add_step(self, step: Step) -> None:
        """Follow a step's changes to its model's header, and give it an entry unless it only sets up."""
        assert self.header is not None
        before = self.headers.get(step.model, self.header)
        header = before.after(step)
        self.headers[step.model] = header
        if step.phase in SETUP_PHASES:
            return
        if step.surroundings:
            self.note_sensors(step.surroundings.devices)
        if step.is_stepped:
            self.has_stepped = True
        last = self.latest.get(step.model) or Entry(step, before, lead=[], prompt="", tokens=0)
        entry = entry_after(last, step, header, has_new_settings=before.settings != header.settings)
        self.entries.append(entry)
        self.latest[step.model] = entry
        is_slowed = step.is_disturbed or not (step.stage_ns is None or header.engine.tracing_is_free)
        if step.phase == "decode" and self.is_main(step.model) and not is_slowed:
            decoded, ns = self.totals.get(header.settings.threads, (0, 0))
            self.totals[header.settings.threads] = decoded + step.tokens, ns + step.wall_ns

    def drop_old(self) -> None:
        """Up to twice as many are kept, so that a selected place has a past, and the lists are seldom moved."""
        length = self.length
        if len(self.entries) >= 2 * KEPT_STEPS:
            del self.entries[:KEPT_STEPS]
        if len(self.readings) >= 2 * KEPT_READINGS:
            del self.readings[:KEPT_READINGS]
        if len(self.requests) > KEPT_REQUESTS:
            self.forgotten.add(self.requests.pop(next(iter(self.requests))))
        if len(self.models) > KEPT_MODELS:
            oldest = next(iter(self.models))
            for by_model in (self.models, self.headers, self.latest):
                by_model.pop(oldest, None)
        if self.selected is not None:
            self.selected = max(0, self.selected - (length - self.length))

    @property
    def has_steps(self) -> bool:
        if not self.entries and any(model.is_polled for model in self.models.values()):  # The probe saw nothing.
            return False
        return self.header is None or "steps" in self.header.provides

    @property
    def length(self) -> int:
        """The number of places on the timeline."""
        return len(self.entries) if self.has_steps else len(self.readings)

    @property
    def cursor(self) -> int:
        return self.arrived - 1 if self.selected is None else self.selected

    @property
    def now_ns(self) -> int:
        """The time up to which records are shown."""
        if self.selected is None and self.arrived == self.length:
            return END_OF_TIME
        return self.entries[self.cursor].step.at_ns if self.has_steps else self.readings[self.cursor].at_ns

    def duration_ns(self, place: int) -> int:
        """Give the time that a replay takes to reach a place from the one before."""
        if self.has_steps:
            return self.entries[place].step.wall_ns
        return self.readings[place].at_ns - self.readings[place - 1].at_ns

    def is_main(self, model: int) -> bool:
        return model not in self.models or self.models[model].role == "main"

    @property
    def model(self) -> int:
        """The id of the model that is shown."""
        if self.chosen_model is not None:
            return self.chosen_model
        if self.has_steps:
            for place in range(self.cursor, max(-1, self.cursor - KEPT_STEPS), -1):
                if self.is_main(model := self.entries[place].step.model):
                    return model
        loaded = [model.id for model in self.models.values() if model.role == "main" and model.at_ns <= self.now_ns]
        return loaded[-1] if loaded else 0

    @property
    def shown_header(self) -> Header | None:
        """The header of the model that is shown, as of its latest step."""
        return self.headers.get(self.model, self.header)

    def choose_next_model(self) -> None:
        """Show each model in turn, and then follow the work again."""
        choices = [None, *self.models]
        place = choices.index(self.chosen_model) if self.chosen_model in choices else 0
        if self.chosen_model is None and self.model == choices[1]:
            place = 1  # the first model is on screen already
        self.chosen_model = choices[(place + 1) % len(choices)]

    def move(self, places: int) -> None:
        """Select the token or reading that many later or earlier, or the last one that way."""
        model = self.model

        def is_a_stop(place: int) -> bool:
            if not self.has_steps:
                return True
            step = self.entries[place].step
            return step.model == model and (step.generates or model in self.models)

        self.walk(places, is_a_stop)

    def walk(self, stops: int, is_a_stop: Callable[[int], bool]) -> None:
        """Select the place that many stops from the cursor, backwards if `stops` is negative, or the last stop."""
        reached = self.cursor
        left = abs(stops)
        way = range(reached + 1, self.length) if stops > 0 else range(reached - 1, -1, -1)
        for place in filter(is_a_stop, way):
            reached = place
            left -= 1
            if left == 0:
                break
        if reached >= 0:
            self.selected = reached
            self.arrived = max(self.arrived, reached + 1)

    def select(self, step: Step) -> None:
        nearby = range(max(0, self.cursor - KEPT_STEPS), min(self.arrived, self.cursor + KEPT_STEPS))
        self.selected = next((place for place in nearby if self.entries[place].step is step), self.selected)

    def tally(self) -> Tally:
        """Sum up all requests that have ended, remembered or not."""
        tally = replace(self.forgotten)
        for request in self.requests.values():
            tally.add(request)
        return tally

    def past(self) -> list[Entry]:
        """Give the latest steps of all models, up to the cursor."""
        return self.entries[max(0, self.cursor + 1 - KEPT_STEPS) : self.cursor + 1]

    def ahead(self) -> list[Entry]:
        """Give the steps that have arrived after the cursor."""
        return self.entries[self.cursor + 1 : min(self.arrived, self.cursor + KEPT_STEPS)]

    def stream(self) -> Recording:
        """Give the latest models, requests and readings up to the cursor, without steps."""
        assert self.header is not None
        now_ns = self.now_ns
        end = bisect_right(self.readings, now_ns, key=lambda reading: reading.at_ns)
        requests = list(self.requests.values())[-KEPT_REQUESTS:]
        if now_ns != END_OF_TIME:
            arrived = [request for request in self.requests.values() if request.arrived_ns <= now_ns]
            requests = [request.as_of(now_ns) for request in arrived[-KEPT_REQUESTS:]]
        return Recording(
            self.header,
            steps=[],
            models=list(self.models.values()),
            requests=requests,
            readings=self.readings[max(0, end - KEPT_READINGS) : end],
        )
