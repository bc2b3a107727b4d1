from contextlib import closing

import gguf
import numpy as np
import pytest

from llmtop.engine.analysis.totals import Totals
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Load, Sampling, Settings
from llmtop.engine.inference.profiling.loop import Loop
from llmtop.engine.inference.profiling.sampling import Sampler
from tests.oracles import plain_llama_logits


def one_run(path, load, **settings):
    loop = Loop(path, Settings(threads=2, **settings), load, silent)
    with closing(loop.backend):
        list(loop.prepare())
        return loop.header(None), list(loop.run())


def test_greedy_tokens_and_their_candidates_equal_plain_numpys(family):
    path, ids = family("llama"), [5, 6, 7]
    _, (prefill, *steps) = one_run(path, Load(ids=tuple(ids), tokens=6), cache_type="f32")
    assert (prefill.phase, prefill.tokens, len(steps)) == ("prefill", 3, 6)
    for step in steps:
        logits = plain_llama_logits(path, ids)[-1]
        chances = np.exp(logits) / np.exp(logits).sum()
        assert (step.position, step.token) == (len(ids), logits.argmax())
        assert [candidate.id for candidate in step.top] == np.argsort(-logits)[:8].tolist()
        assert (step.log_sum_exp, step.entropy) == pytest.approx(
            (np.log(np.exp(logits).sum()), -chances @ np.log(chances)), abs=1e-3
        )
        assert 0 < step.stage_ns.sum() <= step.wall_ns
        ids.append(step.token)


def test_matmul_bytes_are_those_of_the_matrices(tiny):
    header, steps = one_run(tiny, Load(prompt_tokens=4, tokens=1))
    counted = Totals(header.stages, steps[-1:]).bytes[[stage.matmul for stage in header.stages]].sum()
    assert counted == sum(
        t.n_bytes for t in gguf.GGUFReader(tiny).tensors if len(t.shape) == 2 and "embd" not in t.name
    )


def test_an_expert_layer_counts_the_experts_that_ran(family):
    header, (prefill, decode) = one_run(family("qwen3moe"), Load(prompt_tokens=2, tokens=1))
    slot = [stage.identity for stage in header.stages].index(("decoder", 0, "ffn_up_exps"))
    assert len(decode.experts[0]) == 3
    for step in (prefill, decode):
        assert Totals(header.stages, [step]).bytes[slot] == len(step.experts[0]) * 96 * 64 * 4


def test_depth_comes_before_the_prompt_and_batches_cut_it(tiny):
    _, steps = one_run(tiny, Load(prompt_tokens=20, depth=50, tokens=1), batch=8)
    assert [(step.position, step.tokens) for step in steps] == [(50, 8), (58, 8), (66, 4), (70, 1)]


def test_a_full_context_ends_the_run(tiny):
    _, steps = one_run(tiny, Load(prompt_tokens=4), context=7)
    assert steps[-1].position == 6


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.25, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0625, 0.0225]),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0.25, 0]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.5, 0.25, 0.15]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({}, [0, 1, 0, 0]),
    ],
)
def test_sampling(options, weights):
    logits = np.log(np.array([0.1, 0.5, 0.25, 0.15], np.float32))
    first, again = (
        [sample(logits) for _ in range(2000)] for sample in (Sampler(Sampling(**options)) for _ in range(2))
    )
    assert first == again
    np.testing.assert_allclose(np.bincount(first, minlength=4) / 2000, np.divide(weights, sum(weights)), atol=0.035)
