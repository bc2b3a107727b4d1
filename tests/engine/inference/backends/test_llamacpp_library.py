"""Builds of llama.cpp other than the one that llama-cpp-python binds, and the engine's threads."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import open_backend
from llmtop.engine.inference.backends.llamacpp.library import FOLDER_VARIABLE, Library, load_library
from llmtop.engine.model.file import ModelFile
from tests.helpers import refusal, run_json
from tests.oracles import needs_llama_cpp
from tests.programs import find_llama_cpp

pytestmark = needs_llama_cpp


def test_a_build_of_the_bound_version_is_accepted(tiny):
    folder = load_library(None).folder
    report = run_json("profile", tiny, "--engine", "llama.cpp", "--library", folder, "-n", 2, "--threads", 1)
    assert report["decode"]["tokens"] == 2


def test_an_older_build_is_told_what_to_use(tiny):
    folder = Path(find_llama_cpp("llama-server")).parent.parent / "lib"
    if not (folder / "libllama.so.0").exists():
        pytest.skip("needs a shared llama.cpp from before version 1")
    line = refusal("profile", tiny, "--engine", "llama.cpp", "--library", folder, code=3)
    assert "is another version" in line
    assert f"llama-cpp-python {load_library(None).api.__version__}" in line
    assert "llmtop run -- llama-server" in line


@pytest.mark.parametrize(
    ("struct", "added"),
    [
        ("llama_model_params", "tensor_buft_overrides"),
        ("llama_model_params", "kv_overrides"),
        ("llama_model_params", "check_tensors"),
        ("llama_context_params", "n_rs_seq"),
        ("llama_context_params", "ctx_type"),
        ("llama_context_params", "cb_eval_user_data"),
        ("llama_context_params", "moe_cache_size"),
    ],
)
def test_a_library_with_a_field_that_the_bindings_lack_is_refused(monkeypatch, struct, added):
    library = load_library(None)
    fields = [field for field in getattr(library.api, struct)._fields_ if field[0] != added]
    if added == "check_tensors":  # It is among the checked fields, so it moves to the end.
        fields.append((added, ctypes.c_bool))
    bindings = SimpleNamespace(**vars(library.api))
    setattr(bindings, struct, SimpleNamespace(__name__=struct, _fields_=fields))
    monkeypatch.setenv(FOLDER_VARIABLE, str(library.folder))
    with pytest.raises(EngineError, match=rf"another version \({struct}\.\w+ reads .*llmtop run"):
        Library(bindings)


def test_steps_run_on_a_pool_of_the_chosen_size(tiny):
    backend = open_backend(ModelFile(tiny), Settings(engine="llama.cpp", threads=1, context=64))
    empty = backend.snapshot()
    expected = backend.forward([5]).copy()
    backend.set_threads(2)
    pool = backend.context.pools.by_threads[2]
    unused = ctypes.string_at(pool, 128)  # ggml notes the graph that it computes near the start of the pool.
    for threads in (2, 1, 2):
        backend.set_threads(threads)
        backend.restore(empty)
        np.testing.assert_allclose(backend.forward([5]), expected, atol=1e-5)
    assert ctypes.string_at(pool, 128) != unused
    backend.close()
