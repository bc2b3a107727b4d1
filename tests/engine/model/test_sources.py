import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.model import stores
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.tokenizer import Tokenizer
from scripts.random_checkpoints import write_safetensors
from scripts.random_models import Spec, weights, write_model
from tests.helpers import our_logits

SPEC = Spec(keys={".rope.freq_base": 5000.0})
CONFIG = {
    **{"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 5000, "rms_norm_eps": 1e-5},
}
NAMES = {
    **{"blk": "model.layers", "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"},
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "my model é").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    tensors = {".".join(NAMES.get(part, part) for part in name.split(".")): values for name, values in weights(SPEC)}
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def test_a_converted_llama_equals_a_family_that_rotates_halves(folder, tmp_path):
    """Qwen 2 is Llama with rope as Hugging Face has it."""
    spec = Spec("qwen2", head_size=16)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"head_dim": None}))
    write_safetensors(
        folder / "model.safetensors", {".".join(NAMES.get(p, p) for p in n.split(".")): v for n, v in weights(spec)}
    )
    expected = our_logits(write_model(tmp_path / "halves.gguf", spec))
    for source in (folder, folder / "model.safetensors"):
        np.testing.assert_allclose(our_logits(resolve(str(source), silent)), expected, atol=1e-4)


def test_conversion_to_q8_0_happens_once(folder):
    told = []
    first = resolve(f"{folder}:q8_0", silent)
    assert resolve(f"{folder}:Q8_0", lambda *what: told.append(what)) == first and not told
    expected = gguf.quantize(dict(weights(SPEC))["output.weight"], gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(ModelFile(first).tensors["output.weight"].data, expected)


def test_an_interrupted_conversion_leaves_no_half_file(folder, tmp_path):
    def interrupt(_what, done, _total):
        if done > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(str(folder), interrupt)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]


def test_another_family_is_told_how_to_convert(folder):
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(InputError, match="convert_hf_to_gguf"):
        resolve(str(folder), silent)


def test_ollamas_store_and_the_picker(tiny, tmp_path, monkeypatch):
    (manifests := tmp_path / "store/manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    (blob := tmp_path / "store/blobs/sha256-ab12").parent.mkdir()
    blob.write_bytes(tiny.read_bytes())
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{name}"}
        for kind, name in (("template", "00"), ("model", "ab12"))
    ]
    (manifests / "latest").write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert resolve("ollama:Tiny", silent) == resolve("ollama:tiny:latest", silent) == blob
    with pytest.raises(InputError, match="choose from tiny:latest"):
        resolve("ollama:tiny:9b", silent)
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "here.GGUF", replace(SPEC, kind="Q4_0"))
    write_model(tmp_path / "projector.gguf", Spec("clip"))
    found = {each.source: each.type for each in stores.find_models() if each.store in ("here", "Ollama")}
    assert found == {"here.GGUF": "Q4_0", "ollama:tiny:latest": "Q8_0"}


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [(2, None, {2}), ([1, 2], None, {1, 2}), (2, [2, 5, 6, 7], {2, 5, 6, 7}), ([], [3, 10**6], {3})],
)
def test_conversion_keeps_every_end_token(folder, in_config, in_generation_config, expected):
    vocabulary = {"vocab": {letter: index for index, letter in enumerate("abcdefgh")}, "merges": ["a b"]}
    (folder / "tokenizer.json").write_text(json.dumps({"model": vocabulary, "pre_tokenizer": {"type": "ByteLevel"}}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": in_config}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    file = ModelFile(resolve(str(folder), silent))
    assert Tokenizer(file).end_tokens == expected
    read_by_llama_cpp = {file.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")}
    assert read_by_llama_cpp - {None} == set(sorted(expected)[:3])
