"""A file in Ollama's spelling must give what llama.cpp gives for the same model in its own spelling."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_tokenizer
from llmtop.engine.model.chat import encode_chat
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import load_tokenizer
from scripts.random_models import Spec, weights, write_model
from tests.engine.model.test_tokenizers import byte_pair_keys
from tests.families import FAMILIES, WINDOW
from tests.helpers import IDS, TEXTS, our_logits
from tests.oracles import llama_cpp_ids, llama_cpp_logits, needs_llama_cpp


@dataclass
class Twins:
    """A model, and what Ollama's converter writes differently. A key with the value None is left out."""

    upstream: Spec
    keys: dict = field(default_factory=dict)
    renamed: dict = field(default_factory=dict)
    embedded: tuple = ()
    architecture: str = ""
    loads_upstream: bool = False

    def write(self, folder):
        """Return the paths of the upstream file and of Ollama's."""
        tensors = []
        for name, values in weights(self.upstream):
            for upstream_part, ollama_part in self.renamed.items():
                name = name.replace(upstream_part, ollama_part)
            tensors.append((name, values))
        tensors += [(name, np.ones(4, np.float32)) for name in self.embedded]
        architecture = self.architecture or self.upstream.architecture
        spec = replace(self.upstream, architecture=architecture, keys=self.upstream.keys | self.keys)
        return write_model(folder / "upstream.gguf", self.upstream), write_model(folder / "sha256-abc", spec, tensors)


def with_keys(spec, keys):
    return replace(spec, keys=spec.keys | keys)


QWEN35_KEYS = {".attention.head_count_kv": [0, 0, 0, 2], ".rope.dimension_sections": [4, 2, 2]}
GEMMA3_KEYS = {".context_length": 131072, ".attention.layer_norm_rms_epsilon": 1e-6, ".rope.freq_base_swa": 300.0}
MODELS = {
    "qwen35": Twins(FAMILIES["qwen35"], QWEN35_KEYS, {"ssm_dt.bias": "ssm_dt"}),
    "qwen35moe": Twins(
        FAMILIES["qwen35moe"],
        QWEN35_KEYS | {".feed_forward_length": 0},
        {"ssm_dt.bias": "ssm_dt"},
        embedded=("v.patch_embed.weight", "mtp.fc.weight"),
    ),
    "lfm2": Twins(FAMILIES["lfm2"], {".feed_forward_length": 144}, {"token_embd_norm": "output_norm"}),
    "gemma4": Twins(FAMILIES["gemma4"], embedded=("model.vision_tower.std_bias", "a.blk.0.ln1.weight")),
    "gemma4 with experts": Twins(
        replace(FAMILIES["gemma4 with experts"], fused=False),
        renamed={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
    ),
    "gemma3": Twins(
        with_keys(FAMILIES["gemma3"], GEMMA3_KEYS),
        dict.fromkeys((".attention.layer_norm_rms_epsilon", ".rope.scaling.type", ".rope.scaling.factor"))
        | {".rope.freq_base": None, ".rope.global.freq_base": 5000.0}
        | {".rope.freq_base_swa": None, ".rope.local.freq_base": 300.0},
        loads_upstream=True,
    ),
    "mistral3": Twins(
        FAMILIES["mistral3"],
        {".rope.scaling.yarn_log_multiplier": None, ".rope.scaling.mscale_all_dim": 0.7}
        | {".rope.scaling.yarn_beta_fast": None, ".rope.scaling.beta_fast": 2.0}
        | {".attention.temperature_scale": None, ".rope.scaling_beta": 0.3},
        loads_upstream=True,
    ),
    "mistral3 without scaling": Twins(
        Spec("mistral3"),
        {".rope.scaling.type": "default", ".rope.scaling.factor": 0.0, ".rope.scaling.beta_fast": 0.0},
        loads_upstream=True,
    ),
    "gpt-oss": Twins(
        FAMILIES["gpt-oss"],
        {".rope.scaling.type": None},
        {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "sinks.weight": "sinks"},
        architecture="gptoss",
    ),
}


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_llama_cpps_for_the_upstream_twin(tmp_path, name):
    twins = MODELS[name]
    upstream, ollamas = twins.write(tmp_path)
    expected = llama_cpp_logits(upstream, IDS)
    tolerance = 0.02 if name.startswith("gemma") else 2e-4  # llama.cpp looks GELU up in a table of float16
    assert np.abs(our_logits(ollamas) - expected).max() < tolerance
    if twins.loads_upstream:
        logits = our_logits(ollamas, engine="llama.cpp", flash_attention=False, threads=1)
        assert np.abs(logits - expected).max() < tolerance
    else:
        with pytest.raises(InputError, match="Only Ollama's own build"):
            our_logits(ollamas, engine="llama.cpp")


@pytest.mark.parametrize("name", FAMILIES)
def test_upstream_files_need_no_repair(family, name):
    file = ModelFile(family(name))
    assert (file.repaired_keys, file.upstream_refuses) == ({}, False)


def vocabulary_of(architecture, pre):
    return replace(byte_pair_keys(pre), architecture=architecture)


def llama3_vocabulary():
    """Only its size and the place of <|eot_id|> are Llama 3's."""
    spec = byte_pair_keys("llama-bpe")
    tokens = spec.keys["tokenizer.ggml.tokens"]
    tokens += [f"[{number}]" for number in range(len(tokens), 128009)] + ["<|eot_id|>"]
    types = spec.keys["tokenizer.ggml.token_type"]
    types += [1] * (len(tokens) - len(types))
    return replace(spec, vocabulary=len(tokens), width=4)


def gemma4_vocabulary():
    merges = ["t h", "▁ th", "▁th e", "h e", "i n", "in g", "▁ a"]
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges, "tokenizer.ggml.bos_token_id": 1}
    return with_keys(FAMILIES["gemma4"], keys)


VOCABULARIES = {
    "gemma4": lambda: Twins(gemma4_vocabulary(), {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}),
    "lfm2": lambda: Twins(
        vocabulary_of("lfm2", "lfm2"), {"tokenizer.ggml.pre": "default"}, {"token_embd_norm": "output_norm"}
    ),
    "llama 3": lambda: Twins(llama3_vocabulary(), {"tokenizer.ggml.pre": None}),
    "mistral3": lambda: Twins(vocabulary_of("mistral3", "tekken"), {"tokenizer.ggml.pre": "default"}),
}


@needs_llama_cpp
@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_llama_cpps_for_the_upstream_twin(tmp_path, name):
    upstream, ollamas = VOCABULARIES[name]().write(tmp_path)
    expected = llama_cpp_ids(upstream, TEXTS)
    assert llama_cpp_ids(ollamas, TEXTS) != expected  # or the spelling would not matter to these texts
    assert list(map(load_tokenizer(ModelFile(ollamas)).encode, TEXTS)) == expected


@needs_llama_cpp
@pytest.mark.parametrize("name", ["gemma4", "llama 3", "mistral3"])  # llama.cpp cannot load Ollama's lfm2.
def test_llama_cpps_own_tokenizer_gives_the_ids_of_the_upstream_twin(tmp_path, name):
    upstream, ollamas = VOCABULARIES[name]().write(tmp_path)
    tokenizer = open_tokenizer(ModelFile(ollamas), Settings(engine="llama.cpp"))
    assert list(map(tokenizer.encode, TEXTS)) == llama_cpp_ids(upstream, TEXTS)


def test_ollamas_gemma3_gets_the_chat_template_that_its_file_lacks(tmp_path):
    spec = Spec("gemma3", keys=WINDOW | {"tokenizer.ggml.add_padding_token": False})
    tokenizer = load_tokenizer(ModelFile(write_model(tmp_path / "sha256-abc", spec)))
    expected = tokenizer.encode("<start_of_turn>user\nthe thing<end_of_turn>\n<start_of_turn>model\n")
    assert encode_chat(tokenizer, " the thing\n") == expected


@pytest.mark.parametrize(
    "spec",
    [
        Spec("qwen25vl"),
        Spec("qwen3vl"),
        Spec("llama4", extra={"v.class_embd": (4,)}),
        Spec("qwen3next", extra={"blk.0.ssm_dt": (4,)}),
        Spec("gemma3n", extra={"per_layer_token_embd.weight": (300, 64)}),
        Spec("gptoss", experts=4, fused=True),
    ],
    ids=lambda spec: spec.architecture,
)
def test_llama_cpp_is_not_advised_for_a_file_that_it_cannot_load(tmp_path, spec):
    with pytest.raises(InputError, match="Get a GGUF of the model from Hugging Face") as refusal:
        our_logits(write_model(tmp_path / "sha256-abc", spec))
    assert "--engine" not in str(refusal.value)
