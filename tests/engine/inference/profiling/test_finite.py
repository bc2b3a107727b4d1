import json

import numpy as np
import pytest

import llmtop
from llmtop.engine.inference.profiling.finite import are_usable
from scripts.random_models import Spec, weights, write_model
from tests.helpers import run, run_json
from tests.oracles import needs_llama_cpp

ENGINES = ["numpy", pytest.param("llama.cpp", marks=needs_llama_cpp)]
IDS = [10, 11, 12, 13, 14, 15, 16, 17]


def damaged(folder, tensor, row, value=np.nan):
    tensors = dict(weights(Spec()))
    tensors[tensor][row] = value
    return write_model(folder / "damaged.gguf", Spec(), tensors.items())


@pytest.mark.parametrize(
    ("logits", "usable"), [([1, -np.inf], True), ([1, np.nan], False), ([1, np.inf], False), ([-np.inf] * 2, False)]
)
def test_only_a_token_that_is_ruled_out_may_be_infinite(logits, usable):
    assert are_usable(np.array(logits)) == usable


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize(
    ("tensor", "row", "value", "position", "layer"),
    [
        ("output.weight", 7, np.nan, 0, None),
        ("blk.1.ffn_down.weight", 7, np.inf, 0, 1),
        ("token_embd.weight", 15, np.nan, 5, None),
    ],
)
def test_the_damaged_tensor_is_named_and_the_gates_fail(tmp_path, engine, flash, tensor, row, value, position, layer):
    path = damaged(tmp_path, tensor, row, value)
    options = {"engine": engine, "flash_attention": flash, "ids": IDS, "tokens": 3, "threads": 1}
    with pytest.warns(UserWarning, match="stopped being finite"):
        report = llmtop.profile(path, assertions={"throughput": 0}, **options)
    place = report.not_finite
    assert (place.position, place.layer, place.tensors) == (position, layer, (tensor,))
    assert not report.passed
    assert report.findings[0].name == "not_finite"
    assert report.decode.first_position == len(IDS)


def test_every_command_says_it(tmp_path, tiny):
    path = damaged(tmp_path, "blk.1.ffn_down.weight", 7)
    said = "stopped being finite at position 0, in ffn_down of layer 1 (blk.1.ffn_down.weight)"
    bad, good = tmp_path / "bad.json", tmp_path / "good.json"
    short = "-n", 4, "-t", 1, "--prompt-tokens", 4
    assert said in run("profile", path, *short, "--record", bad).stderr
    assert said in run("profile", bad, "--assert-throughput", 0, "--format", "csv", code=1).stderr
    assert said in run("logits", path, "--ids", "4,5", "-t", 1).stderr
    assert said in run("bench", path, *short, "-r", 1, code=3).stderr
    assert run_json("micro", "matmul", path, "-t", 1, "-r", 1)["not_finite"]["layer"] == 1
    assert run_json("profile", tiny, *short, "--record", good, "--assert-throughput", 0)["not_finite"] is None
    assert said in run("diff", good, bad, "--fail-on-regression", 1000, code=1).stderr


def test_an_older_recording_shows_it_by_its_null_logits(tmp_path):
    record = tmp_path / "run.json"
    run("profile", damaged(tmp_path, "output.weight", 7), "--ids", "4,5,6", "-n", 2, "--warmup", 0, "--record", record)
    document = json.loads(record.read_text())
    for step in document["steps"]:
        step.pop("not_finite", None)
    record.write_text(json.dumps(document))
    assert run_json("profile", record, "--assert-throughput", 0, code=1)["not_finite"]["position"] == 2
