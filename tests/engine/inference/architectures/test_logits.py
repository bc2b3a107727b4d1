from dataclasses import replace

import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.architectures import gemma3, llama, network, positions
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.model.file import ModelFile
from scripts.random_models import Spec, write_model
from tests.families import FAMILIES
from tests.helpers import IDS, our_logits
from tests.oracles import llama_cpp_logits, needs_llama_cpp, plain_llama_logits


def tolerance(name):
    """llama.cpp looks GELU up in a table of float16."""
    return 0.08 if "27B" in name else 0.02 if name.startswith("gemma") else 2e-4


@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_llama_cpps(family, name):
    path = family(name)
    expected = llama_cpp_logits(path, IDS)
    assert expected.std() > 0.5
    for settings in ({"batch": 1}, {"batch": 17}, {"batch": 17, "kernels": "reference"}):
        assert np.abs(our_logits(path, **settings) - expected).max() < tolerance(name), settings


@pytest.mark.parametrize("name", FAMILIES)
def test_vector_kernels_equal_their_references(family, name):
    path = family(name)
    assert np.abs(our_logits(path, batch=13) - our_logits(path, kernels="reference")).max() < 5e-4


@pytest.mark.parametrize("settings", [{}, {"batch": 40}, {"flash_attention": False, "batch": 7}, {"threads": 5}])
def test_llama_equals_plain_numpy(family, settings):
    path = family("llama")
    assert np.abs(our_logits(path, **settings) - plain_llama_logits(path, IDS)).max() < 1e-4


@needs_llama_cpp
@pytest.mark.parametrize("fault", ["rope", "norm", "window"])
def test_a_planted_fault_is_seen(family, monkeypatch, fault):
    name = "llama" if fault == "rope" else "gemma3"
    path, norm = family(name), network.rms_norm
    if fault == "rope":
        monkeypatch.setattr(llama, "read_rope", lambda net, **_: positions.read_rope(net, interleaved=False))
    elif fault == "norm":
        monkeypatch.setattr(
            network, "rms_norm", lambda tape, n, x, gain, *rest: norm(tape, n, x, gain + (n == "attn_k_norm"), *rest)
        )
    else:
        monkeypatch.setattr(
            gemma3, "windows", lambda net, period: [w and w + 1 for w in positions.windows(net, period)]
        )
    assert np.abs(our_logits(path) - llama_cpp_logits(path, IDS)).max() > 10 * tolerance(name)


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen35moe fused", "gpt-oss", "lfm2"])
def test_quantized_models_stay_near_their_float_arithmetic(tmp_path, name):
    path = write_model(tmp_path / "model.gguf", replace(FAMILIES[name], kind="Q8_0"))
    expected = our_logits(path, kernels="reference")
    for batch in (1, 40):
        assert np.median(np.abs(our_logits(path, batch=batch) - expected).max(1)) < 0.5


@pytest.mark.parametrize("engine", ["numpy", pytest.param("llama.cpp", marks=needs_llama_cpp)])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35", "lfm2"])
def test_a_snapshot_restores_the_state(family, name, engine):
    backend = open_backend(ModelFile(family(name)), Settings(engine=engine, threads=1, context=600, batch=20))
    backend.forward(IDS[:20])
    snapshot, first = backend.snapshot(), backend.forward(IDS[20:]).copy()
    for _ in range(27):
        backend.forward(IDS[:20])
    backend.restore(snapshot)
    np.testing.assert_allclose(backend.forward(IDS[20:]), first, atol=0.02)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (Spec("mamba"), "architecture 'mamba'.*--engine llama.cpp"),
        (Spec(keys={".attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        (Spec(keys={".attention.max_alibi_bias": 8.0}), "max_alibi_bias"),
        (Spec(keys={".rope.scaling.type": "dynamic"}), "rope scaling 'dynamic'"),
        (Spec(experts=4, keys={".expert_gating_func": 2}), "expert_gating_func"),
        (Spec(extra={"blk.0.attn_q.scale": (1,)}), "tensor blk.0.attn_q.scale"),
        (Spec(keys={".attention.head_count_kv": 3}), "cannot share"),
        (Spec(keys={".attention.key_length": 64}), "has the shape"),
        (Spec(keys={".block_count": 3}), "lacks the tensor blk.2"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, spec, cause):
    with pytest.raises(InputError, match=cause):
        our_logits(write_model(tmp_path / "model.gguf", spec))


def test_a_vocabulary_may_be_padded_past_its_tokens(tmp_path):
    spec = Spec(tied=True, extra={"token_embd.weight": (352, 64)})
    path = write_model(tmp_path / "model.gguf", spec)
    assert np.abs(our_logits(path, [351, 5]) - plain_llama_logits(path, [351, 5])).max() < 1e-4
