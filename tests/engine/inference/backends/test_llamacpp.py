import sys

import numpy as np
import pytest

import llmtop
from llmtop.engine.inference.backends.llamacpp.library import load_library
from scripts.random_models import Spec, weights, write_model
from tests.helpers import IDS, our_logits, refusal
from tests.oracles import llama_cpp_logits, needs_llama_cpp

RUN = {"tokens": 9, "prompt_tokens": 6, "threads": 1, "context": 256}


@needs_llama_cpp
def test_its_logits_are_llama_cpps(family):
    path = family("llama")
    ours = our_logits(path, engine="llama.cpp", batch=40, flash_attention=False)
    np.testing.assert_allclose(ours, llama_cpp_logits(path, IDS), atol=1e-4)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3moe", "qwen35", "lfm2", "gpt-oss", "phi3 short"])
def test_both_engines_name_and_count_stages_alike(family, name):
    ours, theirs = (llmtop.profile(family(name), engine=engine, **RUN) for engine in ("numpy", "llama.cpp"))
    products = [{row.name: row.bytes_per_token for row in report.stages if row.matmul} for report in (ours, theirs)]
    assert products[0] == products[1]
    assert {"attn_core", "kv_store", "rope", "residual", "ffn_act"} <= {row.name for row in theirs.stages}


@needs_llama_cpp
def test_flash_attention_does_not_change_what_attention_is_counted_to_read(tiny):
    reports = [llmtop.profile(tiny, engine="llama.cpp", flash_attention=flash, **RUN) for flash in (True, False)]
    fused, unfused = ({row.name: row.bytes_per_token for row in report.stages} for report in reports)
    assert fused["attn_core"] == unfused["attn_core"] > 0


@needs_llama_cpp
def test_one_token_in_n_is_traced(tiny, tmp_path):
    report = llmtop.profile(tiny, engine="llama.cpp", trace_every=4, record=tmp_path / "run.json", **RUN)
    steps = [step for step in llmtop.load(tmp_path / "run.json").steps if step.phase == "decode"]
    assert [number for number, step in enumerate(steps) if step.stage_ns is not None] == [1, 5]
    assert report.decode.tok_s == pytest.approx(9e9 / sum(step.wall_ns for step in steps))


@needs_llama_cpp
def test_it_profiles_what_the_numpy_engine_lacks(tmp_path):
    spec = Spec("olmo", head_size=16, keys={".attention.layer_norm_epsilon": 1e-5})
    path = write_model(tmp_path / "olmo.gguf", spec, [pair for pair in weights(spec) if "norm" not in pair[0]])
    assert "--engine llama.cpp" in refusal("profile", path)
    rows = {row.name: row for row in llmtop.profile(path, engine="llama.cpp", **RUN).stages}
    assert rows["ffn_up"].bytes_per_token == 2 * 96 * 64 * 4


@needs_llama_cpp
def test_with_no_gpu_it_says_so(tiny):
    if load_library(None).gpu():
        pytest.skip("this llama.cpp has a GPU")
    with pytest.warns(UserWarning, match="no usable GPU"):
        assert llmtop.profile(tiny, engine="llama.cpp", gpu_layers=9, **RUN).settings.gpu_layers == 0


@needs_llama_cpp
def test_a_library_that_fails_to_load_gets_one_line(tiny, tmp_path):
    assert "failed to load" in refusal("profile", tiny, "--engine", "llama.cpp", "--library", tmp_path, code=3)


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(llmtop.InputError, match=r"\[llamacpp\]"):
        load_library.__wrapped__(None)
