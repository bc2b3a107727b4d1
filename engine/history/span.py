"""Makes a recording of what one server did in a span of time. Its report is that of any other recording."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace as replace_fields
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.report_format import HistorySpan
from llmtop.engine.common.errors import InputError
from llmtop.engine.history.encoding import unpacked
from llmtop.engine.history.loads import Load, changes_among, distinct_models
from llmtop.engine.history.periods import HOUR_S, MINUTE_S, Period, shift_period, shifted, shifted_stretch
from llmtop.engine.history.store import open_for_reading
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.sums import SlowStretch

MOST_SINGLE_REQUESTS = 20_000  # The latest are read singly, and the rest as sums.
MOST_SINGLE_HOURS = 48  # that are read by the minute
LEAD_NS = 24 * HOUR_S * 10**9  # A request that ended in the span may have arrived before it.


class ServerHistory(NamedTuple):
    span: HistorySpan
    recording: Recording


def local_time(at_s: float) -> str:
    return datetime.fromtimestamp(at_s).astimezone().isoformat(timespec="seconds")


class SpanReader:
    """Reads the minutes that begin from `since_s` on, and before `until_s`."""

    def __init__(self, connection: sqlite3.Connection, server: str, since_s: int, until_s: int) -> None:
        self.connection = connection
        self.server = server
        self.since_s = since_s
        self.until_s = until_s
        self.whole = Period()
        self.requests: list[Request] = []
        self.single_hours = 0

    def rows(self, columns: str, table: str, since_s: int, until_s: int) -> sqlite3.Cursor:
        where = "server = ? AND at >= ? AND at < ?"
        query = f"SELECT {columns} FROM watches JOIN {table} USING (watch) WHERE {where}"
        return self.connection.execute(query, (self.server, since_s, until_s))

    def hours(self) -> list[tuple[int, int]]:
        """List each watch's hours that have a minute in the span, the latest first."""
        found = self.rows(f"DISTINCT at / {HOUR_S} * {HOUR_S}, watch", "minutes", self.since_s, self.until_s)
        return sorted(found.fetchall(), reverse=True)

    def periods(self, hour: int, watch: int) -> Iterator[tuple[Period, list[Request]]]:
        """Give an hour by its minutes with their requests, or, when there are enough of those, as one sum."""
        wants_requests = len(self.requests) < MOST_SINGLE_REQUESTS and self.single_hours < MOST_SINGLE_HOURS
        if not wants_requests and self.since_s <= hour <= self.until_s - HOUR_S:
            row = self.connection.execute("SELECT period FROM hours WHERE watch = ? AND at = ?", (watch, hour))
            if found := row.fetchone():
                yield unpacked(found[0], Period), []
                return
        self.single_hours += 1
        query = "SELECT period, requests FROM minutes WHERE watch = ? AND at >= ? AND at < ? ORDER BY at DESC"
        bounds = max(hour, self.since_s), min(hour + HOUR_S, self.until_s)
        for data, singles in self.connection.execute(query, (watch, *bounds)).fetchall():
            period = unpacked(data, Period)
            requests = unpacked(singles, list[Request]) if wants_requests else []
            if requests:  # They would count twice.
                period.sums.requests = {}
                period.sums.output_tokens = period.sums.output_ns = 0
            yield period, requests

    def add(self, period: Period, requests: list[Request], ids: dict[int, int]) -> None:
        """Add one watch's period, with the ids that its models have in the whole span."""
        sums = period.sums
        sums.passes = [replace_fields(each, model=ids[each.model]) for each in sums.passes if each.model in ids]
        by_model = sums.requests
        sums.requests = {}
        period.readings = [replace(each, model=ids.get(each.model or 0)) for each in period.readings]
        self.whole.add(period)
        for model, some in by_model.items():  # Two of a watch's models may be one in the span.
            part = Period()
            part.sums.requests = {ids.get(model, 0): some}
            self.whole.add(part)
        self.requests += [replace(request, model=ids.get(request.model, 0)) for request in reversed(requests)]

    def loads(self) -> list[Load]:
        """List all that the server loaded before the span's end, the earliest first."""
        rows = self.rows("watch, at, record", "models", 0, self.until_s).fetchall()
        return sorted(
            (Load(at_s, watch, unpacked(record, ModelLoaded)) for watch, at_s, record in rows),
            key=lambda each: each[:2],
        )

    def header_of(self, watch: int) -> Header:
        (data,) = self.connection.execute("SELECT header FROM watches WHERE watch = ?", (watch,)).fetchone()
        return unpacked(data, Header)

    def read(self) -> ServerHistory | None:
        hours = self.hours()
        if not hours:
            return None
        headers = {watch: self.header_of(watch) for watch in dict.fromkeys(watch for _, watch in hours)}
        loads = self.loads()
        models, ids = distinct_models([load for load in loads if load.watch in headers], headers)
        for hour, watch in hours:
            for period, requests in self.periods(hour, watch):
                self.add(period, requests, ids.get(watch, {}))
        first_s, last_s = self.rows("min(at), max(at)", "minutes", self.since_s, self.until_s).fetchone()
        origin_ns = first_s * 10**9 - LEAD_NS
        shift_period(self.whole, -origin_ns)
        incidents = self.rows("stretch", "incidents", self.since_s, self.until_s).fetchall()
        stretches = [shifted_stretch(unpacked(data, SlowStretch), -origin_ns) for (data,) in incidents]
        self.whole.sums.slow_stretches = stretches
        used = self.whole.models | {request.model for request in self.requests}
        # The probe's header stands for the span if the server had it at any time, since only that has room for passes.
        header = max(headers.values(), key=lambda each: each.source.kind == "probe")
        recording = Recording(
            replace(header, created=local_time(origin_ns / 1e9)),
            steps=[],
            models=[
                replace(loaded, at_ns=max(0, loaded.at_ns - origin_ns))
                for loaded in models
                if loaded.id in used or loaded.at_ns >= first_s * 10**9
            ],
            requests=[replace(shifted(each, -origin_ns), id=number) for number, each in enumerate(self.requests[::-1])],
            readings=sorted(self.whole.readings, key=lambda reading: reading.at_ns),
            earlier=self.whole.sums,
        )
        changes = [change for at_s, change in changes_among(loads, local_time) if at_s >= self.since_s]
        since, until = local_time(first_s), local_time(last_s + MINUTE_S)
        return ServerHistory(HistorySpan(server=self.server, since=since, until=until, changes=changes), recording)


def choose_servers(connection: sqlite3.Connection, wanted: str | None) -> list[str]:
    """Give all servers, or the one that an address, a port or a program's name stands for."""
    rows = connection.execute("SELECT server, header, max(watch) FROM watches GROUP BY server ORDER BY server")
    programs = {server: unpacked(header, Header).source.program or "" for server, header, _ in rows.fetchall()}
    if wanted is None:
        return list(programs)
    name = wanted.casefold().partition("://")[2] or wanted.casefold()
    name = name.rstrip("/").removesuffix("/v1").replace("localhost", "127.0.0.1")
    chosen = [
        server
        for server, program in programs.items()
        if name in (server.casefold().replace("localhost", "127.0.0.1"), server.rpartition(":")[2], program.casefold())
    ]
    if not chosen:
        raise InputError(f"The history has no server {wanted!r}. It has: {', '.join(programs) or 'none'}.")
    return chosen


def nothing_there(connection: sqlite3.Connection, since_s: int, until_s: int) -> InputError:
    def clock(at_s: int) -> str:
        return f"{datetime.fromtimestamp(at_s):%Y-%m-%d %H:%M}"

    first_s, last_s = connection.execute("SELECT min(at), max(at) FROM minutes").fetchone()
    if first_s is None:
        return InputError("The history is empty. Let `llmtop monitor` watch a server first.")
    span = f"from {clock(since_s)} to {clock(until_s)}" if since_s else f"before {clock(until_s)}"
    held = f"{clock(first_s)} to {clock(last_s + MINUTE_S)}"
    return InputError(f"The history has nothing {span}. It reaches from {held}: change --since or --until.")


def read_history(path: Path, since_s: float, until_s: float, server: str | None = None) -> list[ServerHistory]:
    """Give each server's recording of the whole minutes that a span touches."""
    bounds = max(0, int(since_s) // MINUTE_S * MINUTE_S), int(until_s)
    with closing(open_for_reading(path)) as connection:
        try:
            readers = (SpanReader(connection, name, *bounds) for name in choose_servers(connection, server))
            if histories := [history for reader in readers if (history := reader.read())]:
                return histories
            raise nothing_there(connection, *bounds)
        except (sqlite3.Error, ValueError, zlib.error) as error:
            raise InputError(f"The history {path} is damaged: {error}. Move it away, and start anew.") from None
