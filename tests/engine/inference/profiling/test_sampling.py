import numpy as np
import pytest

from llmtop.engine.common.settings import Load, Sampling
from llmtop.engine.inference.profiling.sampling import Sampler
from scripts.random_models import Spec, write_model
from tests.engine.inference.profiling.test_loop import one_run
from tests.oracles import needs_llama_cpp, plain_llama_logits


@pytest.mark.parametrize("engine", ["numpy", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_the_best_token_that_the_file_does_not_suppress_is_chosen(tmp_path, family, engine):
    ids = (5, 6, 7)
    best, second, third = np.argsort(-plain_llama_logits(family("llama"), list(ids))[-1])[:3].tolist()
    spec = Spec(keys={"tokenizer.ggml.suppress_tokens": [best, second, -1, 99999]})
    path = write_model(tmp_path / "suppressing.gguf", spec)
    _, (_, step) = one_run(path, Load(ids=ids, tokens=1), engine=engine, cache_type="f32")
    assert step.token == third


def test_suppressed_tokens_take_no_place_among_the_top_k():
    logits = np.array([9, 1, 1, 0], np.float32)
    sample = Sampler(Sampling(temperature=1.0, top_k=2), suppressed=[0])
    assert {sample(logits) for _ in range(100)} == {1, 2}
    assert logits[0] == 9
