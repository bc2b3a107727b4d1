"""A period holds the sums of a minute or an hour of one watch. Its times are nanoseconds since 1970."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from llmtop.engine.analysis.joined_readings import join_readings
from llmtop.engine.analysis.ledger import slowest_of
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.sums import Earlier, SlowStretch

MINUTE_S = 60
HOUR_S = 3600
Timed = TypeVar("Timed", Request, Reading)


@dataclass
class Period:
    """Its requests are in the sums. The store also keeps them singly, beside the minute in which they ended."""

    sums: Earlier = field(default_factory=Earlier)
    readings: list[Reading] = field(default_factory=list)

    @property
    def models(self) -> set[int | None]:
        """The ids of the models that worked in it, or were ready to."""
        worked = {each.model for each in self.sums.passes} | set(self.sums.requests)
        return {reading.model for reading in self.readings} | worked

    def add(self, other: "Period") -> None:
        self.sums.add(other.sums)
        self.readings += other.readings
        for sums in self.sums.requests.values():
            sums.ledger.slowest = slowest_of(sums.ledger.slowest)


def merged(periods: Iterable[Period], window_s: int) -> Period:
    """Add some periods up, and let each reading stand for so many seconds."""
    whole = Period()
    for period in periods:
        whole.add(period)
    whole.readings = join_readings(whole.readings, window_s * 10**9)
    return whole


def shifted(record: Timed, by_ns: int) -> Timed:
    """Move a record to another clock. Its durations stay, even if that clock has been set meanwhile."""
    if isinstance(record, Reading):
        return replace(record, at_ns=max(0, record.at_ns + by_ns))
    times = {name: getattr(record, name) for name in ("arrived_ns", "started_ns", "first_token_ns", "ended_ns")}
    by_ns = max(by_ns, -record.arrived_ns)
    return replace(record, **{name: ns + by_ns for name, ns in times.items() if ns is not None})


def shift_period(period: Period, by_ns: int) -> None:
    period.readings = [shifted(reading, by_ns) for reading in period.readings]
    for sums in period.sums.requests.values():
        sums.ledger.slowest = [shifted(request, by_ns) for request in sums.ledger.slowest]


def shifted_stretch(stretch: SlowStretch, by_ns: int) -> SlowStretch:
    readings = [shifted(reading, by_ns) for reading in stretch.readings]
    return stretch._replace(start_ns=stretch.start_ns + by_ns, end_ns=stretch.end_ns + by_ns, readings=readings)
