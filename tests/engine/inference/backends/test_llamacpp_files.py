"""The llama.cpp engine runs files whose tokenizer or weight type only llama.cpp knows."""

import numpy as np
import pytest

import llmtop
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend, open_tokenizer
from llmtop.engine.model import header
from llmtop.engine.model.chat import encode_chat
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import load_tokenizer
from scripts.random_models import Spec, quantize, write_model
from tests.engine.model.test_tokenizers import byte_pair_keys
from tests.helpers import IDS, TEXTS, our_logits, refusal, run_json
from tests.oracles import llama_cpp_ids, llama_cpp_logits, needs_llama_cpp

pytestmark = needs_llama_cpp
LLAMA_CPP = Settings(engine="llama.cpp")
RUN = {"engine": "llama.cpp", "tokens": 3, "threads": 1, "context": 256}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deepseek") / "model.gguf", byte_pair_keys("deepseek-v3"))


@pytest.fixture(scope="module")
def q2_0(tmp_path_factory):
    folder = tmp_path_factory.mktemp("q2_0")
    return quantize(write_model(folder / "f32.gguf", Spec(width=256, hidden=256)), folder / "q2_0.gguf", "Q2_0")


def test_text_goes_through_llama_cpps_tokenizer(deepseek):
    tokenizer = open_tokenizer(ModelFile(deepseek), LLAMA_CPP)
    assert [tokenizer.encode(text) for text in TEXTS] == llama_cpp_ids(deepseek, TEXTS)
    for text in TEXTS:
        assert b"".join(map(tokenizer.piece, tokenizer.encode_verbatim(text))).decode() == text
    assert [tokenizer.label(token) for token in tokenizer.end_tokens] == ["<|im_end|>"]


def test_each_command_takes_text_that_the_numpy_engine_refuses(deepseek):
    text = "It costs 12345 yuan."
    (ids,) = llama_cpp_ids(deepseek, [text])
    options = ("-p", text, "--engine", "llama.cpp")
    assert "--engine llama.cpp" in refusal("tokenize", deepseek, "-p", text)
    assert run_json("tokenize", deepseek, *options)["ids"] == ids
    assert run_json("logits", deepseek, *options, "--threads", 1)["ids"] == ids
    assert llmtop.profile(deepseek, prompt=text, **RUN).prefill.tokens == len(ids)


def test_both_tokenizers_agree_on_a_chat(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    file = ModelFile(write_model(tmp_path / "model.gguf", Spec(keys={"tokenizer.chat_template": template})))
    ours = load_tokenizer(file)
    theirs = open_tokenizer(file, LLAMA_CPP)
    assert encode_chat(theirs, "the thing") == encode_chat(ours, "the thing")
    assert theirs.end_tokens == ours.end_tokens
    tokens = range(file.vocabulary_size)
    assert list(map(theirs.piece, tokens)) == list(map(ours.piece, tokens))


def test_a_file_without_a_vocabulary_refuses_text(tmp_path):
    file = ModelFile(write_model(tmp_path / "model.gguf", Spec(keys={"tokenizer.ggml.model": "none"})))
    with pytest.raises(llmtop.InputError, match="has no tokenizer"):
        open_tokenizer(file, LLAMA_CPP).encode("a")


def test_it_runs_a_weight_type_that_the_numpy_engine_refuses(q2_0):
    line = refusal("profile", q2_0)
    assert "Q2_0" in line
    assert "--engine llama.cpp" in line
    rows = {row.name: row for row in llmtop.profile(q2_0, **RUN).stages}
    assert rows["ffn_up"].bytes_per_token == 2 * 256 * 256 // 64 * 18  # two layers, and 18 bytes for 64 weights


def test_it_is_not_advised_for_a_weight_type_in_a_file_that_only_ollama_loads(q2_0):
    file = ModelFile(q2_0)
    file.upstream_refuses = True
    with pytest.raises(llmtop.InputError, match=r"weight type Q2_0.*from Hugging Face") as refused:
        open_backend(file, Settings(threads=1))
    assert "--engine" not in str(refused.value)


def test_a_type_that_is_newer_than_llmtop_is_sized_from_the_file(q2_0, monkeypatch):
    known = ModelFile(q2_0)
    monkeypatch.setattr(header, "WEIGHT_TYPES", {n: kind for n, kind in header.WEIGHT_TYPES.items() if n < 42})
    unknown = ModelFile(q2_0)
    assert unknown.bytes_by_type()["TYPE_42"] == known.bytes_by_type()["Q2_0"]
    ours = our_logits(q2_0, engine="llama.cpp", batch=40, flash_attention=False)
    np.testing.assert_allclose(ours, llama_cpp_logits(q2_0, IDS), atol=1e-4)


def test_the_sizes_of_all_weight_types_are_ggmls():
    from llama_cpp._ggml import libggml

    for number, kind in header.WEIGHT_TYPES.items():
        if kind.name != "Q8_1":  # No file holds it, and the gguf package has its size wrong.
            assert (libggml.ggml_blck_size(number), libggml.ggml_type_size(number)) == kind[1:], kind.name


def test_llama_cpps_tokenizer_is_given_the_repaired_keys(deepseek, tmp_path):
    file = ModelFile(write_model(tmp_path / "model.gguf", byte_pair_keys("default")))
    file.repaired_keys = {"tokenizer.ggml.pre": "deepseek-v3"}
    expected = llama_cpp_ids(deepseek, TEXTS)
    assert expected != llama_cpp_ids(file.path, TEXTS)
    assert list(map(open_tokenizer(file, LLAMA_CPP).encode, TEXTS)) == expected
