import pickle
from types import SimpleNamespace

import pytest

from llmtop.engine.common.child import Status
from llmtop.engine.common.progress import ByteCount
from llmtop.tui import bars
from llmtop.tui.pace import Pace, duration_text
from llmtop.tui.palette import DARK
from llmtop.tui.progress_line import progress_line

GB = 10**9
TOTAL = ByteCount(4 * GB)


def pace_of(*reports):
    """Each report is the seconds on the clock and the amount done."""
    pace = Pace()
    for seconds, done in reports:
        pace.note("Downloading", done, seconds)
    return pace


def test_a_download_shows_its_share_its_bytes_and_the_time_left():
    assert pace_of((0, 0), (25, GB)).figures(GB, TOTAL) == "25% · 1.00 GB of 4.00 GB · about 1 min 15 s left"


def test_a_plain_count_is_not_shown_as_bytes():
    assert pace_of((0, 0), (2, 10)).figures(10, 40) == "25% · about 6 s left"


def test_no_time_is_given_before_there_is_a_speed():
    assert pace_of((0, 0), (0.1, GB)).seconds_left(TOTAL) is None
    assert pace_of((0, GB), (5, GB)).seconds_left(TOTAL) is None
    assert pace_of((0, 0), (5, GB)).figures(GB, ByteCount(0)) == "1.00 GB"


def test_what_a_resumed_download_began_with_is_not_speed():
    assert pace_of((0, 2 * GB), (10, 3 * GB)).seconds_left(TOTAL) == 10


def test_the_estimate_follows_a_change_of_speed():
    assert pace_of((0, 0), (1, 2 * GB), (101, 3 * GB)).seconds_left(TOTAL) == 100


def test_the_next_file_starts_afresh():
    pace = pace_of((0, 0), (10, GB))
    pace.note("Converting", 2 * GB, 20)
    assert pace.seconds_left(TOTAL) is None


@pytest.mark.parametrize(("seconds", "text"), [(0.2, "1 s"), (60, "1 min 0 s"), (754, "12 min"), (7500, "2 h 5 min")])
def test_a_duration_is_rounded(seconds, text):
    assert duration_text(seconds) == text


@pytest.mark.parametrize("width", [50, 80, 160])
def test_a_long_name_gives_way_to_the_figures(width):
    line = progress_line("Downloading " + "模型" * 60, GB, TOTAL, pace_of((0, 0), (25, GB)), width, DARK)
    assert line.cell_len <= width
    assert line.plain.endswith("25% · 1.00 GB of 4.00 GB · about 1 min 15 s left")


def test_the_dashboard_shows_bytes_that_a_worker_reports():
    status = pickle.loads(pickle.dumps(Status("Downloading", GB, TOTAL)))
    source = SimpleNamespace(error=None, status=status, pace=pace_of((0, 0), (1, GB)))
    assert bars.status(source, None, 80, DARK).plain.endswith("1.00 GB of 4.00 GB · about 3 s left")
