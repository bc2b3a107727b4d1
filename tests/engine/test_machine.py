"""The default threads, on topologies that are written from the makers' specifications."""

import os
from typing import NamedTuple

import psutil
import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.findings.machine import too_many_threads
from llmtop.engine.analysis.report import build_report
from llmtop.engine.bench.tune.axes import thread_counts
from llmtop.engine.machine import facts as machine
from llmtop.options.values import ListOf
from tests.synthetic import own_case, recording


class Topology(NamedTuple):
    siblings: list[str]  # each core's thread_siblings_list
    cpu_core: str | None = None  # Intel's list of performance cores


def pairs(cores):
    return [f"{2 * core}-{2 * core + 1}" for core in range(cores)]


def singles(first, last):
    return [str(cpu) for cpu in range(first, last + 1)]


LINUX = {
    "Core i9-12900K": Topology(pairs(8) + singles(16, 23), "0-15"),
    "Core i9-13900K": Topology(pairs(8) + singles(16, 31), "0-15"),
    # Meteor Lake numbers one core's threads 0 and 5, and has two low-power cores after its eight efficiency cores.
    "Core Ultra 7 155H": Topology(["0,5", "1-2", "3-4", "6-7", "8-9", "10-11", *singles(12, 21)], "0-11"),
    "Core Ultra 7 258V": Topology(singles(0, 7), "0-3"),  # Lunar Lake has no SMT.
    "Core Ultra 9 285K": Topology(singles(0, 23), "0-7"),
    "N100": Topology(singles(0, 3)),  # Its efficiency cores are all that it has.
    "Ryzen 7 5800X": Topology([f"{core},{core + 8}" for core in range(8)]),
    "RK3588": Topology(singles(0, 7)),  # big.LITTLE
}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    def install(name, mask=None, quota="max 100000"):
        topology = LINUX[name]
        cpus = set()
        for siblings in topology.siblings:
            for cpu in map(int, siblings.replace("-", ",").split(",")):
                cpus.add(cpu)
                (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
                (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings + "\n")
        if topology.cpu_core:
            (tmp_path / "cpus").write_text(topology.cpu_core + "\n")
        (tmp_path / "cpu.max").write_text(quota + "\n")
        monkeypatch.setattr(machine, "CPUS", tmp_path)
        monkeypatch.setattr(machine, "INTEL_PERFORMANCE_CPUS", tmp_path / "cpus")
        monkeypatch.setattr(machine, "own_cgroups", lambda *_: [tmp_path])
        monkeypatch.setattr(machine, "sysctl", lambda _: "")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask or cpus), raising=False)

    return install


@pytest.mark.parametrize(
    ("name", "threads", "cores"),
    [
        ("Core i9-12900K", 8, 16),
        ("Core i9-13900K", 8, 24),
        ("Core Ultra 7 155H", 6, 16),
        ("Core Ultra 7 258V", 4, 8),
        ("Core Ultra 9 285K", 8, 24),
        ("N100", 4, 4),
        ("Ryzen 7 5800X", 8, 8),
        ("RK3588", 8, 8),
    ],
)
def test_linux(linux, name, threads, cores):
    linux(name)
    assert (machine.default_threads(), machine.usable_cores()) == (threads, cores)


@pytest.mark.parametrize(
    ("limits", "threads"),
    [
        ({"mask": range(4)}, 2),
        ({"mask": [1, 3, 5, 16, 17]}, 3),
        ({"mask": range(16, 22)}, 6),  # only efficiency cores
        ({"quota": "350000 100000"}, 3),
        ({"quota": "1200000 100000"}, 8),
        ({"quota": "50000 100000"}, 1),
    ],
)
def test_masks_and_quotas(linux, limits, threads):
    linux("Core i9-13900K", **limits)
    assert machine.default_threads() == threads


def test_threads_are_pinned_to_performance_cores_first(linux, tmp_path):
    linux("Core Ultra 7 258V")
    (tmp_path / "cpus").write_text("0-1,6,7\n")
    assert machine.fastest_cores(5) == [0, 1, 6, 7, 2]


def test_sweeps_try_both_the_default_and_all_cores(linux):
    linux("Core Ultra 7 155H")
    assert thread_counts() == [6, 5, 4, 3, 16, 22]
    assert ListOf(int).expand("sweep", "threads") == ["1", "2", "3", "4", "6", "8", "12", "16"]


def test_the_finding_counts_all_cores_and_advises_the_default(linux):
    linux("Core i9-13900K")
    report = replace(build_report(recording()), machine=machine.this_machine.__wrapped__())
    assert too_many_threads(own_case(report, threads=24)) is None
    finding = too_many_threads(own_case(report, threads=32))
    assert (finding.summary, finding.advice) == ("32 threads share 24 physical cores.", "Try --threads 8.")


@pytest.mark.parametrize(
    ("tiers", "cores", "threads"),
    [
        pytest.param([("Performance", 4), ("Efficiency", 4)], 8, 4, id="M1"),
        pytest.param([("Performance", 8), ("Efficiency", 2)], 10, 8, id="M1 Pro"),
        pytest.param([("", 8), ("", 2)], 10, 8, id="M1 Pro on a macOS that names no tier"),
        pytest.param([("Super", 4), ("Efficiency", 6)], 10, 4, id="M5"),
        pytest.param([("Super", 5), ("Performance", 10)], 15, 15, id="M5 Pro"),
        pytest.param([("Super", 6), ("Performance", 12)], 18, 18, id="M5 Max"),
        pytest.param([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 12, 6, id="three tiers"),
        pytest.param([("Standard", 6)], 6, 6, id="one tier"),
        pytest.param([], 6, 6, id="no tiers"),
    ],
)
def test_macos(tmp_path, monkeypatch, tiers, cores, threads):
    answers = {"hw.nperflevels": str(len(tiers))} if tiers else {}
    for level, (name, count) in enumerate(tiers):
        answers[f"hw.perflevel{level}.name"] = name
        answers[f"hw.perflevel{level}.physicalcpu"] = str(count)
    monkeypatch.setattr(machine, "sysctl", lambda name: answers.get(name, ""))
    monkeypatch.setattr(machine, "INTEL_PERFORMANCE_CPUS", tmp_path / "absent")
    monkeypatch.setattr(machine, "own_cgroups", lambda *_: [])
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (machine.default_threads(), machine.usable_cores()) == (threads, cores)


@pytest.mark.parametrize(
    ("limit_file", "stat"),
    [
        ("memory.max", "anon 6000\nfile 3500\nshmem 1000\n"),
        ("memory.limit_in_bytes", "rss 5\nshmem 5\ntotal_cache 3500\ntotal_rss 6000\ntotal_shmem 1000\n"),
    ],
)
def test_what_other_processes_hold_in_a_container_is_not_free(tmp_path, monkeypatch, limit_file, stat):
    (tmp_path / limit_file).write_text("10000\n")
    (tmp_path / "memory.stat").write_text(stat)
    monkeypatch.setattr(machine, "own_cgroups", lambda *_: [tmp_path])
    assert machine.free_memory() == 3000
