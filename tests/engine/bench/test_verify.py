import json

import numpy as np
import pytest

from scripts.random_models import Spec, weights, write_model
from tests.helpers import refusal, run, run_json
from tests.oracles import needs_llama_cpp, plain_llama_logits

SPEC = Spec(layers=3)


@pytest.fixture
def good(tmp_path):
    return write_model(tmp_path / "good.gguf", SPEC)


def damaged(folder, tensor, factor):
    tensors = [(name, values * factor if name == tensor else values) for name, values in weights(SPEC)]
    return write_model(folder / "bad.gguf", SPEC, tensors)


@pytest.mark.parametrize("against", ["reference", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_a_sound_model_passes(tiny, against):
    result = run_json("verify", tiny, "--against", against)
    assert result["passed"] and result["first_divergence"] is None and 0 < result["kl_mean"] < 0.01


@pytest.mark.parametrize("engine", ["numpy", pytest.param("llama.cpp", marks=needs_llama_cpp)])
@pytest.mark.parametrize(
    ("stage", "factor"), [("attn_k", 1.5), ("ffn_down", 1.2), ("ffn_norm", 1.2), ("ffn_up", np.nan)]
)
def test_a_damaged_tensor_is_named(good, tmp_path, stage, factor, engine):
    bad = damaged(tmp_path, f"blk.1.{stage}.weight", factor)
    first = run_json("verify", bad, "--against", good, "--engine", engine, "-t", 1, code=1)["first_divergence"]
    assert (first["position"], first["layer"], first["stage"]) == (0, 1, stage)


def test_the_text_plots_error_by_layer_and_tolerances_can_be_set(good, tmp_path):
    bad = damaged(tmp_path, "blk.1.attn_v.weight", 1.1)
    assert "Error by layer" in run("verify", bad, "--against", good, code=1).stdout
    assert run_json("verify", bad, "--against", good, "--max-kl", 1, "--tie", 9)["passed"]


@pytest.mark.parametrize(("tokens", "is_cautioned"), [(3, True), (32, False)])
def test_a_mean_that_fails_over_few_positions_gets_a_caution(tiny, tokens, is_cautioned):
    text = run("verify", tiny, "--prompt-tokens", tokens, "--max-kl", 0, code=1).stdout
    assert ("Give a longer prompt" in text) == is_cautioned


def test_another_engines_logits(good, tmp_path):
    def written(logits):
        positions = [{"top": [{"id": int(i), "logit": row[i]} for i in np.argsort(-row)[:5]]} for row in logits]
        (tmp_path / "theirs.json").write_text(json.dumps({"ids": [4, 8, 15, 16], "positions": positions}), "utf-8-sig")
        return tmp_path / "theirs.json"

    logits = plain_llama_logits(good, [4, 8, 15, 16])
    assert run_json("verify", good, "--against", written(logits))["top1_agreement"] == 1
    logits[2] = logits[2, ::-1].copy()
    assert run_json("verify", good, "--against", written(logits), code=1)["first_divergence"]["position"] == 2
    (tmp_path / "theirs.json").write_text("{}")
    assert "no file of logits" in refusal("verify", good, "--against", tmp_path / "theirs.json")


@needs_llama_cpp
def test_a_gpu_that_is_not_there_is_not_vouched_for(tiny):
    assert "finds no GPU" in refusal("verify", tiny, "--engine", "llama.cpp", "--gpu-layers", "all")
