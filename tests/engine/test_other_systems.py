"""What differs on Windows and macOS, with their answers put in by hand. scripts/check_wine.sh runs the real thing."""

import os
import sys
import time
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.ledger import Ledger
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.verdict import verdict_on
from llmtop.engine.common.quoting import command_line
from llmtop.engine.meters import scheduling
from llmtop.engine.meters.process import Usage, usage_without_proc
from llmtop.engine.records.readings import Counters, Reading, Scheduling
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Booked
from llmtop.engine.servers import polling
from tests.synthetic import SERVER_HEADER

SECOND = 10**9


@pytest.mark.parametrize(
    ("system", "word", "written"),
    [
        ("linux", "my run.json", "'my run.json'"),
        ("win32", r"C:\models\a.gguf", r"C:\models\a.gguf"),
        ("win32", r"C:\My Models\a.gguf", r'"C:\My Models\a.gguf"'),
        ("win32", "C:\\My Models\\", r'"C:\My Models\\"'),
        ("win32", "a&b", '"a&b"'),
        ("win32", "1,2", '"1,2"'),
        ("win32", 'say "hi"', '"say ""hi"""'),
        ("win32", "", '""'),
    ],
)
def test_a_word_is_quoted_for_the_systems_shell(monkeypatch, system, word, written):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        command = command_line(["llmtop", word])
    assert command == f"llmtop {written}"


def test_two_readings_within_one_tick_of_windows_clock_are_apart(monkeypatch):
    counter = iter([5 * SECOND, 5 * SECOND + 3_000_000])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(polling, "COUNTER_TO_MONOTONIC_NS", 95 * SECOND)
        patch.setattr(time, "monotonic_ns", lambda: 100 * SECOND)
        patch.setattr(time, "perf_counter_ns", lambda: next(counter))
        numbering = polling.Numbering(99 * SECOND)
        times = [numbering.now_ns(), numbering.now_ns()]
    assert times == [SECOND, SECOND + 3_000_000]


@pytest.mark.parametrize(
    ("memory", "usage"),
    [({"pfaults": 900, "pageins": 40}, Usage(7, 860, 40)), ({"num_page_faults": 900}, Usage(7, 900, None))],
    ids=["macOS", "Windows"],
)
def test_faults_come_from_psutil(memory, usage):
    process = SimpleNamespace(memory_info=lambda: namedtuple("Memory", memory)(**memory))
    assert usage_without_proc(process, cpu_ns=7) == usage


def test_busy_threads_are_counted_without_proc(monkeypatch):
    """Sixteen threads share two cores for a second, and one more answers HTTP."""

    def threads(seconds):
        return [SimpleNamespace(id=n, user_time=used, system_time=0) for n, used in enumerate(seconds)]

    samples = iter([threads([0] * 17), threads([0.125] * 16 + [0.01]), threads([0.125] * 16 + [0.02])])
    clock = iter([0, SECOND, 2 * SECOND])
    monkeypatch.setattr(scheduling, "HAS_PROC", False)
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(perf_counter_ns=lambda: next(clock), monotonic=lambda: 0))
    monkeypatch.setattr(psutil.Process, "threads", lambda _: next(samples))
    meter = scheduling.SchedulingMeter(os.getpid())
    assert [meter.sample().busy_threads, meter.sample().busy_threads] == [16, 0]


def verdict_with(major_faults, threads, system="Linux x86_64"):
    """Judges a server that spent all its time on a new prompt."""
    request = Request(id=1, model=0, arrived_ns=0, ended_ns=SECOND, booked=Booked(prompt_ns=SECOND), repeats=())
    process = Counters(rss=1, cpu_ns=SECOND, major_faults=major_faults)
    reading = Reading(at_ns=SECOND, since_ns=SECOND, process=process, scheduling=threads)
    recording = Recording(SERVER_HEADER, [], requests=[request], readings=[reading])
    report = build_report(recording)
    report.serving.failed = 0
    report.symptoms.was_full = False
    if system != "Linux x86_64":
        report.machine = replace(report.machine, system=system)
        report.source = replace(report.source, kind="server")
    return verdict_on(Case(report, report.symptoms, Ledger(recording)))


def test_nothing_is_called_right_that_could_not_be_seen():
    assert "Nothing is wrong" in verdict_with(major_faults=0, threads=Scheduling(run_ns=SECOND))
    assert verdict_with(major_faults=0, threads=None).endswith("cannot see whether its threads waited for a core.")
    on_windows = verdict_with(major_faults=None, threads=None, system="Windows AMD64")
    assert "waited for a core, or whether it read its weights from disk. To see that, start it on Linux" in on_windows
