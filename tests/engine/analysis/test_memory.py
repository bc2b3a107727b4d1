"""The sizes of a server's buffers in its report."""

import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.memory import memory_use
from llmtop.engine.records.descriptions import Placement
from llmtop.engine.records.readings import Counters, Reading
from tests.synthetic import SERVER_HEADER

MB = 10**6
PLACEMENTS = (
    Placement(device="CPU", state_bytes=2 * MB, scratch_bytes=7 * MB),
    Placement(device="Vulkan0", state_bytes=50 * MB, scratch_bytes=90 * MB),
)


@pytest.mark.parametrize(("read", "expected"), [({}, (2, 7)), ({"scratch_bytes": 9 * MB}, (2, 9))])
def test_the_first_pass_tells_the_processors_buffers_until_a_reading_does(read, expected):
    readings = [Reading(at_ns=1, since_ns=0, process=Counters(rss=40 * MB, **read))]
    use = memory_use(replace(SERVER_HEADER, placements=PLACEMENTS), [], readings)
    assert (use.kv_cache_mb, use.scratch_mb, use.rss_mb) == (*expected, 40)
