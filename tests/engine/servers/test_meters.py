"""Holds the CPU time that llmtop reads of another process against that process's own clock."""

import subprocess
import sys

import psutil
import pytest

from llmtop.engine.servers.meters import cpu_seconds

TELLS_ITS_CPU_TIME = "import sys, time\nfor _ in sys.stdin: print(time.process_time(), flush=True)"


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no finer clock than psutil's.")
def test_cpu_time_is_not_rounded_to_ticks():
    """A rounded time jumps by 10 ms, which makes an idle server look busy, and the polls then keep it awake."""
    command = [sys.executable, "-c", TELLS_ITS_CPU_TIME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        process = psutil.Process(child.pid)

        def by_its_own_clock():
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        for _ in range(20):
            assert by_its_own_clock() <= cpu_seconds(process) <= by_its_own_clock()
    with pytest.raises(psutil.NoSuchProcess):
        cpu_seconds(process)
