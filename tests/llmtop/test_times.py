"""Times as people type them. Now is Thursday, 31 December 2026, at ten in the morning in Berlin."""

import sys
import time
from datetime import datetime

import pytest

from llmtop.commands.monitor import listening_address
from llmtop.engine.common.errors import InputError
from llmtop.options.times import duration, read_time

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Only Unix can change its time zone.")
NOW = datetime(2026, 12, 31, 10, 0)


@pytest.fixture(autouse=True)
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def local(seconds):
    return f"{datetime.fromtimestamp(seconds):%m-%d %H:%M}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "12-31 08:00"),
        ("1h30m", "12-31 08:30"),
        (" 90 Minutes ago", "12-31 08:30"),
        ("an hour ago", "12-31 09:00"),
        ("1,5h", "12-31 08:30"),
        ("9:15", "12-31 09:15"),
        ("15:30", "12-30 15:30"),
        ("3pm", "12-30 15:00"),
        ("Yesterday", "12-30 00:00"),
        ("yesterday at 9:15", "12-30 09:15"),
        ("monday", "12-28 00:00"),
        ("2026-12-03", "12-03 00:00"),
        ("2026-12-24T15:30Z", "12-24 16:30"),
        ("24.12.2026 15:30", "12-24 15:30"),
        ("12/24/2026", "12-24 00:00"),
        ("3 Dec", "12-03 00:00"),
    ],
)
def test_a_start(text, expected):
    assert local(read_time(text, "--since", NOW)) == expected


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("yesterday", "yesterday", "12-31 00:00"),
        ("2026-12-03 15:00", "15:30", "12-03 15:30"),
        ("2026-12-03 23:00", "1:00", "12-04 01:00"),
        ("2026-12-01", "2026-12-03", "12-04 00:00"),
    ],
)
def test_an_end(since, until, expected):
    assert local(read_time(until, "--until", NOW, since_s=read_time(since, "--since", NOW))) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("03/04/2026", "may be 2026-03-04 or 2026-04-03"),
        ("3", "may be an hour, a day or a duration"),
        ("2026-10-25 02:30", "came twice"),
        ("2026-03-29 02:30", "was skipped"),
        ("tea time", "is no time"),
        ("", "is no time"),
        ("9" * 400, "is no time"),
    ],
)
def test_a_time_that_is_none_or_ambiguous(text, said):
    with pytest.raises(InputError, match=said):
        read_time(text, "--since", NOW)


def test_durations_and_addresses():
    assert (duration("30d"), duration("7"), duration("12H")) == (30 * 86400, 7 * 86400, 12 * 3600)
    assert [listening_address(text) for text in ("", "9000", ":9000", "0.0.0.0", "[::1]:1")] == [
        ("127.0.0.1", 9464), ("127.0.0.1", 9000), ("127.0.0.1", 9000), ("0.0.0.0", 9464), ("::1", 1),
    ]  # fmt: skip
    with pytest.raises(InputError):
        listening_address("box:port")
