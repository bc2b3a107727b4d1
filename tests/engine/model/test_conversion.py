"""`python -m scripts.check_conversion --store` writes the logits that `transformers` gives for these checkpoints."""

import json

import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.model.chat import encode_chat
from llmtop.engine.model.convert import converter_for
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.tokenizer import CHARACTER_OF_BYTE, load_tokenizer
from scripts.random_checkpoints import IDS, VARIANTS, write_checkpoint
from tests.helpers import DATA, our_logits
from tests.oracles import llama_cpp_ids, llama_cpp_logits, needs_llama_cpp

EXPECTED = json.loads((DATA / "transformers_logits.json").read_text())
WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


@pytest.fixture(autouse=True)
def conversions_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("llmtop.engine.model.convert.cache_folder", lambda name: tmp_path / name)


def converted(tmp_path, name, changes=None, files=None, quant=""):
    folder = write_checkpoint(tmp_path / "model", VARIANTS[name] | (changes or {}))
    for file_name, content in (files or {}).items():
        (folder / file_name).write_text(json.dumps(content))
    return resolve(f"{folder}{quant}", silent)


def last_logits(logits, name):
    return logits[-1, : len(EXPECTED[name])]


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_equal_those_of_transformers(tmp_path, name):
    logits = our_logits(converted(tmp_path, name), IDS, batch=40, kernels="reference")
    np.testing.assert_allclose(last_logits(logits, name), EXPECTED[name], atol=1e-4)


@needs_llama_cpp
@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_runs_the_conversion_as_transformers_runs_the_original(tmp_path, name):
    bound = 0.02 if name.startswith("gemma") else 2e-4  # llama.cpp looks GELU up in float16
    logits = llama_cpp_logits(converted(tmp_path, name), IDS)
    np.testing.assert_allclose(last_logits(logits, name), EXPECTED[name], atol=bound)


@pytest.mark.parametrize("name", ["granite hybrid tied", "lfm2 tied"])
def test_reshaped_tensors_survive_quantization(tmp_path, name):
    logits = our_logits(converted(tmp_path, name, quant=":Q8_0"), IDS, batch=40, kernels="reference")
    np.testing.assert_allclose(last_logits(logits, name), EXPECTED[name], atol=0.15)


def test_the_rope_parameters_of_transformers_5_are_read(tmp_path):
    name = "gemma3 vision linear"
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    changes = {"rope_parameters": ropes, "rope_scaling": None, "rope_theta": 7, "rope_local_base_freq": 7}
    logits = our_logits(converted(tmp_path, name, changes), IDS, batch=40, kernels="reference")
    np.testing.assert_allclose(last_logits(logits, name), EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling 'dynamic'"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "part of each head"),
        ("phi3", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3 untied capped", {"layer_types": ["full_attention", "sliding_attention"]}, "irregular"),
        ("lfm2 tied", {"conv_bias": True}, "biases"),
    ],
)
def test_what_a_conversion_would_lose_is_refused_in_one_line(tmp_path, name, changes, cause):
    with pytest.raises(InputError, match=f"^[^\n]*{cause}[^\n]*Find a GGUF"):
        converted(tmp_path, name, changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ({"num_local_experts": 4}, "experts"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
        ({"layer_types": 3}, "inconsistent"),
    ],
)
def test_the_config_alone_is_enough_to_refuse(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS["granite hybrid tied"] | changes))
    with pytest.raises(InputError, match=cause):
        converter_for(tmp_path, None)


def sentencepiece(normalizer):
    """The bytes have the ids 3 to 258, so "▁" is 259, "a" 260, "▁a" 261 and "▁▁" 262."""
    tokens = ["<pad>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "▁▁"]
    model = {"vocab": {text: n for n, text in enumerate(tokens)}, "merges": ["▁ ▁", "▁ a"], "byte_fallback": True}
    added = [{"id": 1, "content": "<s>", "special": True}, {"id": 262, "content": "▁▁", "special": False}]
    return {"model": model, "normalizer": normalizer, "added_tokens": added}


def byte_level(*, ignore_merges=False, normalizer=None):
    """A byte's id is its value. "ab" is 256, and "abc", which no merge makes, is 257."""
    tokens = [*(chr(CHARACTER_OF_BYTE[byte]) for byte in range(256)), "ab", "abc"]
    model = {"vocab": {text: n for n, text in enumerate(tokens)}, "merges": [["a", "b"]]}
    return {
        "model": model | {"ignore_merges": ignore_merges},
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": WORDS}},
        "added_tokens": [{"id": 258, "content": "<|user|>", "special": True}],
    }


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "tokenizer", "text", "expected"),
    [
        ("gemma3", sentencepiece({"type": "Replace"}), "a  a", [260, 262, 260]),
        ("phi3", sentencepiece({"type": "Prepend"}), "a  a", [261, 262, 260]),
        ("granite hybrid tied", byte_level(), "abc", [256, 99]),
        ("llama", byte_level(ignore_merges=True), "abc", [257]),
    ],
)
def test_both_engines_tokenize_as_the_checkpoint_says(tmp_path, name, tokenizer, text, expected):
    path = converted(tmp_path, name, files={"tokenizer.json": tokenizer})
    assert load_tokenizer(ModelFile(path)).encode(text) == expected
    assert llama_cpp_ids(path, [text]) == [expected]


def test_gemmas_runs_of_spaces_show_as_spaces(tmp_path):
    path = converted(tmp_path, "gemma3", files={"tokenizer.json": sentencepiece(None)})
    assert load_tokenizer(ModelFile(path)).label(262) == "  "


def test_the_chat_template_and_qwens_normalizer_are_kept(tmp_path):
    files = {
        "tokenizer.json": byte_level(normalizer={"type": "NFC"}),
        "tokenizer_config.json": {"chat_template": "<|user|>{{ messages[0].content }}"},
    }
    tokenizer = load_tokenizer(ModelFile(converted(tmp_path, "qwen2", files=files)))
    assert encode_chat(tokenizer, "e\u0301") == [258, *"\u00e9".encode()]
