"""Every released command, flag, JSON key, CSV column and Python name still exists. New ones may be added.

A name leaves the stored files only together with its upgrade step in CHANGELOG.md.
"""

import pytest

import llmtop
import llmtop.cli
from scripts.freeze_release import commands, keys_of_schema, output_shape, python_names, write_inputs
from scripts.schemas import FORMATS, schema_text
from tests.helpers import run_json
from tests.released.stored import each_entry, missing


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with the files that the stored commands name."""
    folder = tmp_path_factory.mktemp("released")
    write_inputs(folder)
    return folder


@each_entry("commands.json")
def test_a_command_keeps_its_arguments_and_flags(name, released):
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
def test_a_format_keeps_its_keys(name, released):
    """This covers the keys that a short run does not print, such as those of a finding or of a gate."""
    assert not missing(released, keys_of_schema(schema_text(FORMATS[name])))


@each_entry("outputs.json")
def test_a_command_still_prints_its_keys_and_columns(name, released, inputs):
    today = output_shape(name, inputs)
    assert not missing(released["keys"], today["keys"])
    # A script may pick a column by its number, so new columns go at the end.
    assert today["columns"][: len(released["columns"])] == released["columns"]


@each_entry("python.json")
def test_import_llmtop_keeps_its_names(name, released):
    today = python_names()
    assert name in today
    if released:
        new = today[name]
        assert new["positional"][: len(released["positional"])] == released["positional"]
        assert not missing(released["keywords"], new["keywords"] + new["positional"])


def test_the_released_errors_share_a_base():
    assert issubclass(llmtop.InputError, llmtop.LlmtopError)
    assert issubclass(llmtop.EngineError, llmtop.LlmtopError)
