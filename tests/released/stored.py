"""Reads what the latest release promised, and the recordings that releases made."""

import json

import pytest

from tests.helpers import DATA

RELEASED = DATA / "released"
RECORDINGS = [*sorted(RELEASED.glob("recordings/*.json")), DATA / "recording-v1.json", DATA / "recording-v2.json"]

each_recording = pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def each_entry(file):
    """Run a test for each entry of a stored file, with its `name` and its `released` value."""
    entries = read(RELEASED / file)
    return pytest.mark.parametrize(("name", "released"), entries.items(), ids=entries)


def missing(released, today):
    return sorted(set(released) - set(today))
