from contextlib import closing
from itertools import islice

import pytest

from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Load, Settings
from llmtop.engine.inference.profiling import producer
from llmtop.engine.inference.profiling.producer import LoopProducer
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.meters import peaks
from llmtop.engine.records.descriptions import Peaks
from llmtop.engine.records.recording import Recording

PEAKS = Peaks(threads=1, gb_s=10, gflop_s=20, integer_gop_s=30)


@pytest.fixture(autouse=True)
def measurements(tmp_path, monkeypatch):
    """No peaks are known at first, and each measurement is noted in this list."""
    noted = []

    def measure(_function, threads):
        noted.append(threads)
        return PEAKS

    monkeypatch.setattr(peaks, "cache_path", lambda threads: tmp_path / f"peaks-{threads}.json")
    monkeypatch.setattr(peaks, "isolated", measure)
    return noted


def first_steps(model, runs=None, **choices):
    load = Load(ids=(5, 6), tokens=3, runs=runs, warmup=0)
    loop = LoopProducer(RunSpec(str(model), Settings(threads=1), load, **choices), silent)
    with closing(loop.loop.backend):
        return Recording(loop.header, [step for _ in range(12) for step in islice(loop.produce(), 1)])


def steps_with_peaks(recording):
    return [(step.run, step.position) for step in recording.steps if step.changes and step.changes.peaks]


def test_an_endless_run_measures_the_peaks_after_its_first_answer(tiny, measurements):
    recording = first_steps(tiny, interactive=True)
    assert recording.header.peaks is None
    assert steps_with_peaks(recording) == [(1, 0)]
    assert [header.peaks for header, _ in recording.stretches()] == [PEAKS]
    again = first_steps(tiny, interactive=True)
    assert (again.header.peaks, steps_with_peaks(again), measurements) == (PEAKS, [], [1])


def test_a_long_answer_is_interrupted_for_the_peaks(tiny, monkeypatch):
    monkeypatch.setattr(producer, "LONGEST_DECODE_WITHOUT_PEAKS_NS", 0)
    assert steps_with_peaks(first_steps(tiny, interactive=True)) == [(0, 3)]


@pytest.mark.parametrize(
    "choice", [{"runs": 1}, {"record": "run.json"}, {"measure_peaks": True}, {"interactive": False}]
)
def test_other_runs_have_the_peaks_in_their_header(tiny, choice):
    recording = first_steps(tiny, **{"interactive": True} | choice)
    assert (recording.header.peaks, steps_with_peaks(recording)) == (PEAKS, [])
