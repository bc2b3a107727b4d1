"""Sums one watch's records up as they come, into rows for the store and growth for the metrics."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.incidents import slow_stretches
from llmtop.engine.analysis.joined_readings import join_readings
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.symptoms import is_busy
from llmtop.engine.analysis.whole_run import WholeRun
from llmtop.engine.common.redaction import redacted
from llmtop.engine.history.encoding import packed
from llmtop.engine.history.periods import MINUTE_S, Period, merged, shift_period, shifted, shifted_stretch
from llmtop.engine.history.store import Row
from llmtop.engine.monitor.growth import Growth, GrowthMeter
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.sums import SlowStretch

SETTLING_NS = 2_000_000_000  # A request that seemed over may go on within this time.
READING_WINDOW_S = 10  # that a stored reading stands for
JUDGED_MINUTES = 5  # on which the metric of findings rests
READINGS_FOR_THE_USUAL = 3600  # with passes, against which an incident stands out
READINGS_OF_AN_INCIDENT = 8
LONGEST_LABEL = 100


class Update(NamedTuple):
    """What a worker tells the monitor every few seconds."""

    rows: list[Row]
    model: str  # the one that the server works on
    is_up: bool
    growths: dict[str, Growth]  # by the model's name
    findings: list[str] | None  # None while those of the last update stand


class Summary:
    """`clock` gives the nanoseconds since 1970. Records keep their own clock, which neither jumps nor runs in sleep."""

    def __init__(self, server: str, header: Header, clock: Callable[[], int] = time.time_ns) -> None:
        self.header = header
        self.clock = clock
        self.watch = clock() // 10**9 << 20 | secrets.randbits(20)  # A later watch has a larger id.
        self.header_row = Row("watches", (self.watch,), (server, packed(header)))
        self.whole_run = WholeRun(header)
        self.readings: list[Reading] = []  # since the latest update
        self.paced: deque[Reading] = deque(maxlen=READINGS_FOR_THE_USUAL)
        self.minutes: deque[Period] = deque([Period()], maxlen=JUDGED_MINUTES)
        self.minute_number = 0
        self.minute_s = clock() // 10**9 // MINUTE_S * MINUTE_S
        self.requests: list[Request] = []  # of this minute
        self.is_written = False  # this minute, at least once
        self.stored_models: dict[int, ModelLoaded] = {}
        self.load_times_ns: dict[int, int] = {}  # since 1970, by model
        self.incident_ends: dict[int, int] = {}  # by the start of each that was stored
        self.growth_meter = GrowthMeter()
        self.latest: Reading | None = None

    def take(self, record: Record) -> None:
        if isinstance(record, Reading):
            self.readings.append(record)
            self.latest = record
        else:
            self.whole_run.add(record)

    def label_of(self, model: int | None) -> str:
        loaded = self.whole_run.models.get(model or 0)
        return redacted(loaded.description.short_name)[:LONGEST_LABEL] if loaded else ""

    def model_rows(self, offset_ns: int) -> list[Row]:
        """A model is written again when its table of stages has grown."""
        rows = []
        for number, loaded in self.whole_run.models.items():
            if self.stored_models.get(number) is not loaded:
                self.stored_models[number] = loaded
                at_ns = self.load_times_ns.setdefault(number, loaded.at_ns + offset_ns)
                rows.append(Row("models", (self.watch, number), (at_ns // 10**9, packed(replace(loaded, at_ns=at_ns)))))
        return rows

    def incident_rows(self, offset_ns: int) -> list[Row]:
        """Give the incidents that are new or have gone on. One that overlaps a stored one takes its place."""
        rows = []
        for stretch in slow_stretches(self.paced):
            overlapping = (
                start for start, end in self.incident_ends.items() if start < stretch.end_ns and stretch.start_ns < end
            )
            key = next(overlapping, stretch.start_ns)
            if stretch.end_ns > self.incident_ends.get(key, 0):
                self.incident_ends[key] = stretch.end_ns
                stored = shifted_stretch(with_few_readings(stretch), offset_ns)
                rows.append(Row("incidents", (self.watch, key), (stored.start_ns // 10**9, packed(stored))))
        oldest_ns = self.paced[0].at_ns if self.paced else 0
        self.incident_ends = {start: end for start, end in self.incident_ends.items() if end >= oldest_ns}
        return rows

    def findings(self) -> list[str]:
        """Name the findings of the last minutes. An idle server has none."""
        recent = merged(self.minutes, READING_WINDOW_S)
        if not any(map(is_busy, recent.readings)) and not recent.sums.requests:
            return []
        since_ns = recent.readings[0].at_ns if recent.readings else 0
        used = recent.models
        models = [replace(loaded, at_ns=self.load_times_ns[loaded.id]) for loaded in self.stored_models.values()]
        models = [loaded for loaded in models if loaded.id in used or loaded.at_ns >= since_ns]
        recording = Recording(self.header, [], models=models, readings=recent.readings, earlier=recent.sums)
        return [finding.name for finding in build_report(recording).findings]

    def minute_row(self) -> Row:
        period = self.minutes[-1]
        period.readings = join_readings(period.readings, READING_WINDOW_S * 10**9)
        self.is_written = True
        return Row("minutes", (self.watch, self.minute_number), (self.minute_s, packed(period), packed(self.requests)))

    def begin_minute(self, minute_s: int) -> None:
        self.minute_number += 1
        self.minute_s = minute_s
        self.minutes.append(Period())
        self.requests = []
        self.is_written = False

    def settled_until(self, now_ns: int) -> int:
        """A server that works and ends no pass is in a long one, and the requests that seemed over may be in it."""
        steps = self.whole_run.steps
        is_in_a_pass = self.latest is not None and is_busy(self.latest)
        return min(now_ns - SETTLING_NS, steps[-1].at_ns - 1 if steps and is_in_a_pass else now_ns)

    def update(self, now_ns: int, *, is_last: bool = False) -> Update:
        """Sum up all that has come. An idle minute is written only at its start and at its end, to let a disk rest."""
        wall_ns = self.clock()
        offset_ns = wall_ns - now_ns
        sums, ended = self.whole_run.take_sums(now_ns if is_last else self.settled_until(now_ns))
        readings, self.readings = self.readings, []
        self.paced.extend(reading for reading in readings if reading.pace)
        models = list(self.whole_run.models.values())
        model = (self.latest.model if self.latest else None) or (models[-1].id if models else 0)
        piece = Recording(self.header, [], models=models, requests=ended, readings=readings)
        has_worked = bool(ended or sums.passes or any(map(is_busy, readings)))
        growths: dict[str, Growth] = {}
        for number, growth in self.growth_meter.of(piece, sums.passes, model).items():
            growths.setdefault(self.label_of(number), Growth()).add(growth)

        rows = self.model_rows(offset_ns)
        period = Period(sums, readings)
        shift_period(period, offset_ns)
        self.minutes[-1].add(period)
        self.requests += [shifted(without_shape(request), offset_ns) for request in ended]
        minute_s = wall_ns // 10**9 // MINUTE_S * MINUTE_S
        ends_a_minute = minute_s != self.minute_s or is_last
        if has_worked or ends_a_minute or not self.is_written:
            rows += [self.header_row, self.minute_row()]
        if is_last or any(reading.pace for reading in readings):
            rows += self.incident_rows(offset_ns)
        findings = self.findings() if ends_a_minute else None
        if ends_a_minute:
            self.begin_minute(minute_s)
        state = self.latest.server.state if self.latest and self.latest.server else None
        return Update(rows, self.label_of(model), state != "gone" and not is_last, growths, findings)


def without_shape(request: Request) -> Request:
    """Leave out which stretches a prompt repeats. They take most of a request's room, and no report needs them."""
    return replace(request, repeats=()) if request.repeats else request


def with_few_readings(stretch: SlowStretch) -> SlowStretch:
    window_ns = (stretch.end_ns - stretch.start_ns) // READINGS_OF_AN_INCIDENT + 1
    return stretch._replace(readings=join_readings(stretch.readings, window_ns))
