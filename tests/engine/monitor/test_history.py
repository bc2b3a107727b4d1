"""The store and its reports, on made-up traffic whose true figures are known."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.incidents import slow_stretches
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.history import span
from llmtop.engine.history.span import read_history
from llmtop.engine.monitor.growth import Growth
from llmtop.engine.monitor.keeper import Keeper
from llmtop.engine.monitor.metrics import MOST_MODELS, Metrics
from llmtop.engine.monitor.summary import Update
from llmtop.engine.records.readings import Pace, Reading
from scripts.made_up_history import SECOND, MadeUpServer
from tests.helpers import DATA

HOUR = 3600
START = int(time.time()) // HOUR * HOUR - 5 * HOUR


@pytest.fixture
def keeper(tmp_path):
    said = []
    with closing(Keeper(tmp_path / "history.sqlite", 30 * 24 * HOUR, said.append)) as keeper:
        keeper.said = said
        yield keeper


def keep(keeper, updates):
    for update in updates:
        keeper.add(update.rows)
    keeper.write()


def report_on(keeper, since=0, until=START + 1000 * HOUR):
    (history,) = read_history(keeper.path, since, until)
    return build_report(history.recording)


def test_a_span_has_its_own_requests_and_its_incident_has_a_time_and_a_cause(keeper):
    server = MadeUpServer(START)
    keep(keeper, [*server.serve(120), *server.serve(60, slowdown=4), *server.serve(120), server.stop()])
    whole = report_on(keeper)
    assert (whole.serving.requests, whole.decode.tokens) == (300, 1200)
    assert whole.waits.decode_s == pytest.approx(0.2 * 240 + 0.8 * 60, rel=0.02)
    slow = report_on(keeper, START + 120, START + 180)  # By itself, it has nothing usual to be compared with.
    assert slow.serving.requests == pytest.approx(60, abs=2)
    (incident,) = slow.incidents
    assert (incident.finding, incident.slowdown) == ("busy_machine", pytest.approx(4, rel=0.1))
    assert incident.start.startswith(span.local_time(START + 120)[:19])
    assert not report_on(keeper, START + 240).incidents


def test_hours_give_the_sums_of_their_minutes(keeper, monkeypatch):
    server = MadeUpServer(START - 60)
    updates = list(server.serve(120))
    server.offset_ns += 2 * HOUR * SECOND
    keep(keeper, [*updates, *server.serve(60), server.stop()])
    by_minutes = report_on(keeper)
    monkeypatch.setattr(span, "MOST_SINGLE_REQUESTS", 0)
    assert keeper.store.connection.execute("SELECT count(*) FROM hours").fetchone() == (3,)
    by_hours = report_on(keeper)
    assert by_hours.serving.requests == by_minutes.serving.requests == 180
    assert by_hours.waits.total_s == pytest.approx(by_minutes.waits.total_s)
    assert by_hours.stages[0].total_ms == pytest.approx(by_minutes.stages[0].total_ms)
    assert by_hours.serving.tpot_ms.p50 == pytest.approx(by_minutes.serving.tpot_ms.p50, rel=0.01)


@pytest.mark.parametrize("jump_s", [HOUR, -HOUR, -30])
def test_a_suspend_or_a_change_of_the_clock_makes_no_incident_and_loses_nothing(keeper, jump_s):
    server = MadeUpServer(START)
    updates = list(server.serve(92))
    server.offset_ns += jump_s * SECOND
    keep(keeper, [*updates, *server.serve(88), server.stop()])
    report = report_on(keeper)
    assert (report.serving.requests, report.incidents) == (180, [])
    assert report.slowest_requests[0].waits.total_s < 0.25


def test_a_kill_loses_under_ten_seconds(keeper):
    server = MadeUpServer(START)
    keep(keeper, server.serve(39))
    assert report_on(keeper).serving.requests > 29


def test_after_a_full_disk_the_store_resumes_with_all_that_waited(keeper):
    server = MadeUpServer(START, layers=30)
    connection = keeper.store.connection
    connection.execute("PRAGMA max_page_count = 1")  # SQLite then refuses to grow, as on a full disk.
    keep(keeper, server.serve(120))
    keep(keeper, server.serve(60))
    connection.execute("PRAGMA max_page_count = 1000000")
    keep(keeper, [server.stop()])
    assert ["disk is full" in keeper.said[0], "written again" in keeper.said[1], len(keeper.said)] == [True, True, 2]
    assert report_on(keeper).serving.requests == 180


def test_what_is_older_than_keep_goes(keeper):
    for start_s in (START - 40 * 24 * HOUR, START):
        server = MadeUpServer(start_s)
        keep(keeper, [*server.serve(30), server.stop()])
    keeper.tidy()
    assert report_on(keeper).serving.requests == 30
    assert keeper.store.connection.execute("SELECT count(*) FROM watches").fetchone() == (1,)


def test_a_store_of_version_1_opens_whole_and_a_newer_or_foreign_one_is_refused(tmp_path):
    path = shutil.copy(DATA / "history-v1.sqlite", tmp_path / "history.sqlite")
    (history,) = read_history(path, 0, 1 << 40)
    report = build_report(history.recording)
    assert (report.serving.requests, report.decode.tokens, len(report.incidents)) == (90, 360, 1)
    for statement, said in (("user_version = 2", "Upgrade llmtop"), ("application_id = 7", "another program's")):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {statement}")
        with pytest.raises(InputError, match=said):
            read_history(path, 0, 1 << 40)
        with pytest.raises(InputError, match=said):
            Keeper(path, HOUR, print)
    path.write_text("no database")
    with pytest.raises(InputError, match="not a database"):
        read_history(path, 0, 1 << 40)


def test_labels_are_bounded_and_findings_come_and_go():
    metrics = Metrics()
    for number in range(3 * MOST_MODELS):
        metrics.take("a", Update([], f"m{number}", True, {f"m{number}": Growth(durations=[1])}, ["queueing"]))
    samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    assert len({sample.labels["model"] for sample in samples}) == MOST_MODELS
    assert [sample.name for sample in samples].count("llmtop_finding") == 1
    metrics.take("a", Update([], "m", True, {}, []))
    assert not [each for family in metrics.registry.collect() for each in family.samples if "name" in each.labels]


def test_a_request_that_seems_over_during_a_very_long_pass_counts_once(keeper):
    """The probe ends a request that has gone quiet, and takes that back when its next pass ends."""
    server = MadeUpServer(time.time() - 600)
    updates = list(server.serve(10))
    seemed_over = server.summary.whole_run.requests[10]
    for _ in range(2):
        server.now_ns += 5 * SECOND
        server.summary.take(replace(server.summary.latest, at_ns=server.now_ns, pace=None))
        updates.append(server.summary.update(server.now_ns))
    server.summary.take(replace(seemed_over, ended_ns=server.now_ns, generated_tokens=5))
    keep(keeper, [*updates, server.stop()])
    served = report_on(keeper).serving
    assert (served.requests, served.generated_tokens) == (10, 41)


def test_a_very_long_pass_does_not_cut_an_incident_in_two():
    def reading(at_s, passes, decode_s):
        pace = Pace(passes=passes, tokens=passes, decode_ns=decode_s * SECOND)
        return Reading(at_ns=at_s * SECOND, since_ns=SECOND, pace=pace)

    readings = [reading(at_s, 50 if at_s <= 10 else 5, 1) for at_s in range(1, 15)] + [reading(20, 1, 6)]
    assert [(each.start_ns, each.end_ns) for each in slow_stretches(readings)] == [(10 * SECOND, 20 * SECOND)]
