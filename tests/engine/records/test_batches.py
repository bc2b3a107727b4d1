"""The quick way to decode steps must give what a JSON parser gives, and must hide no damage."""

import json
import random

import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.records import batches
from llmtop.engine.records.numbers import parse_lists
from llmtop.engine.records.reader import read_recording
from tests.synthetic import recording, save

LINE = 150  # It holds the step of that number, in a later batch than the first.


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "run.json", recording(runs=1, tokens=250))


def change_line(path, old, new):
    lines = path.read_text().splitlines(keepends=True)
    assert old in lines[LINE]
    lines[LINE] = lines[LINE].replace(old, new, 1)
    path.write_text("".join(lines))


def replace_first_time(path, new):
    first = json.loads(path.read_text())["steps"][LINE - 1]["stage_ns"][0]
    change_line(path, f'"stage_ns":[{first}', f'"stage_ns":[{new}')


def assert_times_are_those_of_json(path):
    expected = [step["stage_ns"] for step in json.loads(path.read_text())["steps"]]
    steps = read_recording(path).steps
    assert [None if step.stage_ns is None else step.stage_ns.tolist() for step in steps] == expected
    return steps


def test_numbers_of_every_length():
    chance = random.Random(1)
    lists = [[0], *([10**digits // 10, chance.randrange(10**digits), 10**digits - 1] for digits in range(1, 19)), [7]]
    numbers, ends = parse_lists([",".join(map(str, each)).encode() for each in lists])
    assert [part.tolist() for part in np.split(numbers, ends[:-1])] == lists


def test_llmtops_own_lines_take_the_quick_way(path):
    lines = [line.lstrip(b",") for line in path.read_bytes().splitlines()[1:-1]]
    assert all(step for _, step in batches.with_steps(lines))


@pytest.mark.parametrize("time", ["0", "99999999", "100000000", "2147483648", str(1 << 62), " 5", "5.0", "5e2"])
def test_unusual_times(path, time):
    replace_first_time(path, time)
    steps = assert_times_are_those_of_json(path)
    assert steps[LINE].stage_ns.dtype == np.int32


@pytest.mark.parametrize("other", ['"future":{"stage_ns":[1,2]},', '"stage_ns":[1,2],', '"a\\"stage_ns":[1,2],'])
def test_another_list_of_that_name_is_not_taken(path, other):
    change_line(path, '"run"', other + '"run"')
    assert_times_are_those_of_json(path)


@pytest.mark.parametrize("time", ["-5", "05", "", "5x", "5:", "+5", "5 5", "[5]", "null", "9" * 30, "5,5"])
def test_damage_is_named_as_without_the_quick_way(path, monkeypatch, time):
    replace_first_time(path, time)
    with pytest.raises(InputError, match=f"damaged in step {LINE}:") as quick:
        read_recording(path)
    monkeypatch.setattr(batches, "split_step", lambda _: None)
    with pytest.raises(InputError) as slow:
        read_recording(path)
    assert str(quick.value) == str(slow.value)
