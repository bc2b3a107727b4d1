import subprocess
import sys

import psutil
import pytest

from llmtop.engine.meters.process import ProcessMeter

TOUCH_MEMORY = "input(); memory = b'x' * 200_000_000; print(flush=True); input()"


def test_the_meter_reads_another_process():
    with subprocess.Popen([sys.executable, "-c", TOUCH_MEMORY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        meter = ProcessMeter(child.pid)
        assert meter.sample().rss < 100_000_000
        child.stdin.write(b"\n")
        child.stdin.flush()
        child.stdout.readline()
        counters = meter.sample()
        assert counters.rss > 200_000_000
        if sys.platform == "linux":
            assert counters.minor_faults >= 200_000_000 // (2 << 20)  # even with huge pages
            assert meter.sample().minor_faults < counters.minor_faults
        child.kill()
    with pytest.raises(psutil.NoSuchProcess):
        meter.sample()
