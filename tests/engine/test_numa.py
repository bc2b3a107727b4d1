"""NUMA placement, on files that are laid out as in /proc and /sys."""

import os
import sys

import pytest

from llmtop.engine.meters import scheduling
from llmtop.engine.meters.scheduling import nodes_of_processors, remote_page_share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These files are Linux's.")

# Node 0 holds 4,096 kB in huge pages and 3,904 kB in small ones, and node 1 holds 2,000 kB.
NUMA_MAPS = """55d0c0000000 default file=/usr/bin/llama-server
7f0000000000 default file=/models/m.gguf mapped=1476 mapmax=2 N0=976 N1=500 kernelpagesize_kB=4
7f8000000000 default file=/anon_hugepage\\040(deleted) huge anon=2 dirty=2 N0=2 kernelpagesize_kB=2048
"""


def test_processors_are_found_in_their_nodes(tmp_path):
    for name in ("node0/cpu0", "node0/cpulist", "node1/cpu12", "node1/cpumap"):
        (tmp_path / name).mkdir(parents=True)
    assert nodes_of_processors(tmp_path) == {0: 0, 12: 1}


@pytest.mark.parametrize(("run_ns", "share"), [((0, 9), 0.8), ((9, 0), 0.2), ((5, 5), 0.3), ((8, 2), 0.0)])
def test_the_share_of_pages_that_lie_away_from_the_work(tmp_path, run_ns, share):
    (tmp_path / "numa_maps").write_text(NUMA_MAPS)
    for thread, processor in (("7", 0), ("8", 12)):
        (tmp_path / "task" / thread).mkdir(parents=True)
        # proc(5) numbers the fields from 1, and the processor is the 39th.
        (tmp_path / "task" / thread / "stat").write_text(f"{thread} (a) b) S {'3 ' * 35}{processor} 3 3")
    weights = {"7": run_ns[0], "8": run_ns[1], "9": 100}  # The last thread has ended.
    assert remote_page_share(tmp_path, weights, {0: 0, 12: 1}) == pytest.approx(share)


@pytest.mark.parametrize(
    ("node_of", "run_ns", "share"), [({0: 0, 1: 1}, 0, 0.5), ({0: 0, 1: 1}, 10**9, None), ({0: 0, 1: 0}, 0, None)]
)
def test_pages_are_read_only_at_rest_and_with_several_nodes(monkeypatch, node_of, run_ns, share):
    monkeypatch.setattr(scheduling, "remote_page_share", lambda *_: 0.5)
    meter = scheduling.SchedulingMeter(os.getpid())
    meter.node_of = node_of
    meter.follow_placement(run_ns, 10**9)
    assert meter.remote_page_share == share
