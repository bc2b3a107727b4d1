import copy

import msgspec
import pytest

import llmtop
from llmtop.engine.analysis.report import build_report
from tests.helpers import run
from tests.synthetic import recording, save


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "run.json", recording(runs=1, tokens=3))


def test_a_report_encodes_as_the_analysis_does(path):
    report = llmtop.profile(path)
    encoded = msgspec.json.encode(report)
    assert isinstance(report, llmtop.Report)
    assert encoded == msgspec.json.encode(build_report(llmtop.load(path)))
    assert msgspec.json.decode(encoded, type=llmtop.Report) == report


@pytest.mark.parametrize("ending", ["txt", "md", "json", "csv", "svg", "trace.json"])
def test_a_report_saves_what_the_command_writes(path, tmp_path, ending):
    report = llmtop.profile(path)
    report.save(tmp_path / f"python.{ending}")
    run("profile", path, "-o", tmp_path / f"command.{ending}")
    written = (tmp_path / f"command.{ending}").read_text()
    assert (tmp_path / f"python.{ending}").read_text() == written
    if ending == "txt":
        assert f"{report}\n" == written


def test_saving_refuses_what_cannot_work(path, tmp_path):
    report = llmtop.profile(path)
    with pytest.raises(llmtop.InputError, match="would overwrite"):
        report.save(path)
    with pytest.raises(llmtop.InputError, match="no format 'pdf'"):
        report.save(tmp_path / "x", format="pdf")
    with pytest.raises(llmtop.InputError, match="no steps"):
        copy.copy(report).save(tmp_path / "x.svg")
