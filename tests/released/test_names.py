"""Every released command, flag, JSON key, CSV column and Python name still exists. New ones may be added."""

import shutil

import pytest

import llmtop
import llmtop.cli
from scripts.freeze_release import commands, json_keys, keys_of_schema, output_shape, python_names
from scripts.schemas import FORMATS, schema_text
from tests.helpers import run, run_json
from tests.released.stored import each_entry, each_release, missing, read


@each_entry("commands.json")
def test_a_command_keeps_its_arguments_and_flags(release, name, released):
    today = commands(llmtop.cli.llmtop)[name]
    assert not missing(released["flags"], today["flags"])
    for spelling, old in released["flags"].items():
        new = today["flags"][spelling]
        assert new["same_as"] == today["flags"][old["same_as"]]["same_as"], spelling
        assert new["takes_value"] == old["takes_value"], spelling
        assert new["takes_list"] or not old["takes_list"], spelling
        assert new["repeats"] or not old["repeats"], spelling
        assert not missing(old["choices"], new["choices"]), spelling

    count = len(released["arguments"])
    for old, new in zip(released["arguments"], today["arguments"][:count], strict=True):
        assert old["required"] or not new["required"]
        assert new["many"] or not old["many"]
    assert not any(added["required"] for added in today["arguments"][count:])


def test_both_spellings_of_the_prompt_give_the_same_text(tiny):
    for spelling in ("-p", "--prompt"):
        assert run_json("tokenize", tiny, spelling, "the a")["ids"] == [1, 261, 262]  # BOS, "▁the" and "▁a"


@each_entry("schemas.json")
def test_a_format_keeps_its_keys(release, name, released):
    """This covers the keys that a short run does not print, such as those of a finding or of a gate."""
    assert not missing(released, keys_of_schema(schema_text(FORMATS[name])))


@each_entry("outputs.json")
def test_a_command_still_prints_its_keys_and_columns(release, name, released, inputs):
    shutil.copytree(release / "recordings", inputs, dirs_exist_ok=True)
    today = output_shape(name, inputs)
    assert today["exit_code"] == released["exit_code"]
    assert not missing(released["keys"], today["keys"])
    # A script may pick a column by its number, so new columns go at the end.
    assert today["columns"][: len(released["columns"])] == released["columns"]


@each_entry("recording-arguments.json")
def test_a_new_recording_has_the_released_keys(release, name, released, inputs, tmp_path):
    if "llama.cpp" in released:
        pytest.importorskip("llama_cpp")
    run("profile", *released.split(), "--record", tmp_path / "new.json", cwd=inputs)
    old = read(release / "recordings" / f"{name}.json")
    new = read(tmp_path / "new.json")
    assert new["version"] == old["version"]
    # A step has `surroundings` only now and then, so a quick run may have none.
    assert missing(json_keys(old), json_keys(new)) in ([], [".steps[].surroundings"])


@each_release
def test_import_llmtop_keeps_its_names(release):
    released = read(release / "python.json")
    today = python_names(release / "recordings")
    assert not missing(released["names"], today["names"])
    assert not missing(released["attributes"], today["attributes"])
    for name, old in released["functions"].items():
        new = today["functions"][name]
        assert new["positional"][: len(old["positional"])] == old["positional"], name
        assert not missing(old["keywords"], new["keywords"] + new["positional"]), name


def test_the_released_errors_share_a_base():
    assert issubclass(llmtop.InputError, llmtop.LlmtopError)
    assert issubclass(llmtop.EngineError, llmtop.LlmtopError)
