from collections import Counter
from itertools import pairwise

import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.chat import encode_chat, render
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import CHARACTER_OF_BYTE, load_tokenizer
from scripts.random_models import Spec, write_model
from tests.helpers import TEXTS
from tests.oracles import llama_cpp_ids, needs_llama_cpp


def byte_pair_keys(pre):
    """Merges that are learned across word ends, so that every cut of a pre-tokenizer changes the ids."""
    symbols = list("".join(TEXTS).encode().decode("latin-1").translate(CHARACTER_OF_BYTE))
    tokens, merges = [chr(character) for character in CHARACTER_OF_BYTE.values()], []
    for _ in range(260):
        (left, right), _ = Counter(pairwise(symbols)).most_common(1)[0]
        merges.append(f"{left} {right}")
        tokens += [left + right] * (left + right not in tokens)
        symbols = f" {' '.join(symbols)} ".replace(f" {left} {right} ", f" {left}{right} ").split()
    keys = {"model": "gpt2", "pre": pre, "tokens": [*tokens, "<s>", "<|im_end|>"], "merges": merges, "scores": None}
    keys |= {"token_type": [1] * len(tokens) + [3, 3], "bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1}
    return Spec(vocabulary=len(tokens) + 2, keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@needs_llama_cpp
@pytest.mark.parametrize(
    "pre", ["sentencepiece", None, "gpt-2", "smollm", "llama-bpe", "lfm2", "qwen2", "qwen35", "tekken", "gpt-4o"]
)
def test_ids_equal_llama_cpps(tmp_path, pre):
    path = write_model(tmp_path / "model.gguf", Spec() if pre == "sentencepiece" else byte_pair_keys(pre))
    assert list(map(load_tokenizer(ModelFile(path)).encode, TEXTS)) == llama_cpp_ids(path, TEXTS)


def test_pieces_join_to_the_text(tmp_path):
    tokenizer = load_tokenizer(ModelFile(write_model(tmp_path / "model.gguf", byte_pair_keys("qwen2"))))
    for text in TEXTS:
        assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text


def test_an_unknown_tokenizer_offers_ids(tmp_path):
    with pytest.raises(InputError, match=r"'future'.*--ids"):
        load_tokenizer(ModelFile(write_model(tmp_path / "model.gguf", byte_pair_keys("future")))).encode("a")


def test_a_chat_has_one_bos(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    template += "{{ eos_token }}"
    tokenizer = load_tokenizer(
        ModelFile(write_model(tmp_path / "m.gguf", Spec(keys={"tokenizer.chat_template": template})))
    )
    assert [tokenizer.label(token) for token in encode_chat(tokenizer, "a")] == ["<s>", " a", "</s>"]
    assert render("{{ strftime_now('%Y') | length }}", "", "", "") == "4"


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ 'x' * 10000000000 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% if %}",
    ],
)
def test_templates_stay_in_their_sandbox(template):
    with pytest.raises(InputError, match="--raw"):
        render(template, "hello", "", "")
