import os

import msgspec
import pytest

from llmtop.engine.meters.peaks import cache_path, known_peaks
from llmtop.engine.records.descriptions import Peaks


@pytest.mark.parametrize("disturbed", [False, True])
def test_only_peaks_from_a_busy_machine_expire(tmp_path, monkeypatch, disturbed):
    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path))
    peaks = Peaks(threads=3, gb_s=10, gflop_s=20, integer_gop_s=30, disturbed=disturbed)
    cache_path(3).parent.mkdir()
    cache_path(3).write_bytes(msgspec.json.encode(peaks))
    assert known_peaks(3) == peaks
    os.utime(cache_path(3), (0, 0))
    assert known_peaks(3) == (None if disturbed else peaks)
