"""Reads what scripts/freeze_release.py stored of each release."""

import json

import pytest

from tests.helpers import DATA

RELEASES = sorted((DATA / "released").iterdir())
RECORDINGS = [
    pytest.param(path, id=f"{release.name}: {path.stem}")
    for release in RELEASES
    for path in sorted(release.glob("recordings/*.json"))
]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_recording = pytest.mark.parametrize("recording", RECORDINGS)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def each_entry(pattern):
    """Run a test for each entry of the stored files that match, with its `release`, `name` and `released` value."""
    entries = [
        pytest.param(release, name, released, id=f"{release.name}: {name}")
        for release in RELEASES
        for path in sorted(release.glob(pattern))
        for name, released in read(path).items()
    ]
    assert entries, f"No release has stored {pattern}."
    return pytest.mark.parametrize(("release", "name", "released"), entries)


def missing(released, today):
    return sorted(set(released) - set(today))
