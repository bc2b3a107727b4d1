"""The llama.cpp engine reads the clock in ggml's abort callback, and steps through a graph only where it must."""

from contextlib import closing

import numpy as np
import pytest

import llmtop
from llmtop.engine.common.settings import Settings
from llmtop.engine.ggml.stamps import NodeOrder
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.backends.llamacpp.callback import Word
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.model.file import ModelFile
from tests.families import FAMILIES
from tests.helpers import IDS, refusal
from tests.oracles import needs_llama_cpp

pytestmark = needs_llama_cpp
RUN = {"engine": "llama.cpp", "tokens": 10, "prompt_tokens": 6, "threads": 1, "context": 256}


def opened(path, engine="llama.cpp", threads=1, **settings):
    backend = open_backend(ModelFile(path), Settings(engine=engine, threads=threads, context=512, **settings))
    backend.compile(batches=True)
    return closing(backend)


@pytest.mark.parametrize("name", FAMILIES)
def test_stamping_times_every_stage_and_changes_no_logit(family, name):
    with opened(family(name)) as traced, opened(family(name), trace_every=0) as bare:
        assert traced.info.tracing_is_free
        for ids in (IDS[:7], IDS[7:8], IDS[8:11], IDS[11:12]):
            np.testing.assert_array_equal(traced.forward(ids, traced=True), bare.forward(ids))
            stage_ns = traced.trace().stage_ns
            assert all(ns > 0 for stage, ns in zip(traced.stages, stage_ns, strict=True) if stage.matmul)
        assert traced.tracer.state[Word.STOPS] == 0  # The scheduler ran the last token's graph in one piece.


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "gpt-oss"])
def test_its_experts_and_their_bytes_are_the_numpy_engines(family, name):
    def routing(backend, ids):
        backend.forward(ids, traced=True)
        trace = backend.trace()
        # In the last layer, llama.cpp routes only the tokens whose logits are wanted.
        last = max(trace.experts) if len(ids) > 1 else None
        sizes = sorted(
            (backend.stages[stage].layer, size)
            for stage, size in trace.stage_bytes.items()
            if backend.stages[stage].layer != last
        )
        return {layer: used for layer, used in trace.experts.items() if layer != last}, sizes

    with opened(family(name), threads=2, flash_attention=False) as theirs, opened(family(name), "numpy") as ours:
        for ids in (IDS[:3], *([token] for token in IDS[3:9])):
            experts, sizes = routing(theirs, ids)
            assert experts
            assert (experts, sizes) == routing(ours, ids)


def test_every_token_is_traced_and_the_overhead_comes_from_the_timers_cost(tiny, tmp_path):
    report = llmtop.profile(tiny, record=tmp_path / "run.json", **RUN)
    recording = llmtop.load(tmp_path / "run.json")
    wall_ns = sum(step.wall_ns for step in recording.steps if step.phase == "decode")
    assert report.decode.traced_tokens == 10
    assert report.overhead_share == pytest.approx(10 * recording.header.engine.timer_ns / wall_ns)
    assert report.overhead_share > 0


@pytest.mark.parametrize(
    ("owner", "method", "answer"), [(Library, "has_accelerator", True), (NodeOrder, "stamped", None)]
)
def test_it_steps_through_some_tokens_where_stamps_cannot_be_placed(tiny, monkeypatch, owner, method, answer):
    monkeypatch.setattr(owner, method, lambda *_: answer)
    with opened(tiny) as backend:
        assert not backend.info.tracing_is_free
        assert backend.settings.trace_every == 8
        backend.forward(IDS[:1], traced=True)
        stage_ns = backend.trace().stage_ns
        assert all(ns > 0 for stage, ns in zip(backend.stages, stage_ns, strict=True) if stage.matmul)
    with pytest.raises(llmtop.InputError, match="--delay needs"), opened(tiny, delay=("ffn_up", 1)):
        pass


def test_a_delay_reaches_its_stage_on_two_threads(tiny):
    with opened(tiny, threads=2, delay=("ffn_down", 40)) as backend:
        backend.forward(IDS[:1], traced=True)
        times = zip(backend.stages, backend.trace().stage_ns, strict=True)
        assert [ns >= 20e6 for stage, ns in times if stage.name == "ffn_down"] == [True, True]


def test_a_delay_slows_untraced_tokens_too(tiny):
    report = llmtop.profile(tiny, delay=("ffn_up", 20), trace_every=0, **RUN)
    assert report.decode.tok_s < 1000 / 20


def test_a_delay_in_an_unknown_stage_lists_the_stages(tiny):
    assert "ffn_up" in refusal("profile", tiny, "--engine", "llama.cpp", "--delay", "nowhere=1")
