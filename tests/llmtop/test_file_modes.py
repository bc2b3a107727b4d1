"""A replaced file keeps its mode, and a new one that may hold a prompt is private from its first byte."""

import os
import stat
import sys

import pytest

import llmtop
from llmtop.engine.common.files import replacing
from llmtop.output.destination import Output
from tests.helpers import run
from tests.synthetic import recording, save

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def existing(path, mode):
    path.write_text("old")
    path.chmod(mode)
    return path


def test_a_new_recording_and_report_are_private(tiny, tmp_path):
    files = tmp_path / "run.json", tmp_path / "report.json"
    run("profile", tiny, "-t", 1, "-n", 2, "-p", "a secret", "--record", files[0], "-o", files[1])
    assert [mode_of(file) for file in files] == [0o600, 0o600]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o444])
def test_a_replaced_report_keeps_its_mode(tmp_path, mode):
    path = existing(tmp_path / "report.md", mode)
    os.utime(path, (0, 0))
    llmtop.profile(recording()).save(path)
    assert (mode_of(path), "tok/s" in path.read_text()) == (mode, True)
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("is_new", [True, False])
def test_a_report_is_private_while_it_is_written(tmp_path, is_new):
    path = tmp_path / "report.txt" if is_new else existing(tmp_path / "report.txt", 0o600)
    seen = []

    def pieces():
        seen.extend(map(mode_of, tmp_path.glob(".*.part")))
        yield "a secret"

    Output(path=path).write(pieces())
    assert seen == [0o600]


def test_an_earlier_recording_and_an_empty_file_keep_their_modes(tmp_path):
    path = tmp_path / "run.json"
    path.touch(0o640)
    assert mode_of(save(path, recording())) == 0o640
    assert mode_of(save(path, recording())) == 0o600
    assert mode_of(tmp_path / "run.1.json") == 0o640


def test_a_cached_file_follows_the_umask_and_then_keeps_its_mode(tmp_path):
    for path, mode in ((tmp_path / "new", 0o644), (existing(tmp_path / "old", 0o750), 0o750)):
        with replacing(path) as scratch:
            scratch.write_text("code")
        assert mode_of(path) == mode


def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    path = existing(tmp_path / "report.txt", 0o640)
    Output(path=path).write(["a secret"])
    assert mode_of(path) == 0o600
