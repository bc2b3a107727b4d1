"""Stores the graphs that llama.cpp builds for small random models, so that naming and costs are tested without it.

Run `python -m scripts.store_graphs` with the extra `llamacpp` installed. It rewrites the files in tests/data/graphs.
"""

import ctypes
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from gguf import GGMLQuantizationType

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.inference.backends.llamacpp.library import Library, load_library
from llmtop.engine.inference.backends.llamacpp.nodes import check_layout, read_graph
from scripts.random_models import Spec, write_model

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "graphs"
CONTEXT = 256
MODELS = {
    "dense": Spec("llama", kind="Q8_0", tied=True),
    "experts": Spec("qwen3moe", kind="Q8_0", experts=8, used=3),
    "hybrid": Spec("qwen35", kind="Q8_0", layers=4),
}


class Pass(NamedTuple):
    """One forward pass of one of `MODELS`."""

    model: str
    tokens: int = 1  # of all sequences together
    outputs: int = 1  # the last so many tokens give logits
    sequences: int = 1
    flash_attention: bool = True
    cache_type: str = "F16"


PASSES = {
    "dense-decode": Pass("dense"),
    "dense-batch": Pass("dense", tokens=7, outputs=2),
    "dense-no-logits": Pass("dense", tokens=7, outputs=0),
    "dense-streams": Pass("dense", tokens=6, outputs=2, sequences=3),
    "dense-streams-no-flash": Pass("dense", tokens=6, outputs=2, sequences=3, flash_attention=False),
    "dense-f32-cache": Pass("dense", cache_type="F32"),
    "dense-q8-cache": Pass("dense", cache_type="Q8_0"),
    "experts-decode": Pass("experts"),
    "experts-batch": Pass("experts", tokens=7, outputs=2),
    "experts-no-logits": Pass("experts", tokens=7, outputs=0),
    "hybrid-decode": Pass("hybrid"),
    "hybrid-streams": Pass("hybrid", tokens=6, outputs=2, sequences=3),
}


def capture(library: Library, path: Path, wanted: Pass) -> Graph:
    """Run one pass, and read its whole graph, views included."""
    api = library.api
    addresses: list[int] = []

    def note_node(address: int, _asks: bool, _user: Any) -> bool:
        addresses.append(address)
        return False  # The scheduler need not stop after this node.

    model_options = api.llama_model_default_params()
    model_options.n_gpu_layers = 0
    model = api.llama_model_load_from_file(os.fsencode(path), model_options)

    callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)(note_node)
    options = api.llama_context_default_params()
    options.n_ctx = CONTEXT * wanted.sequences
    options.n_seq_max = wanted.sequences
    options.kv_unified = False  # Each sequence gets a stream of the cache.
    options.n_threads = options.n_threads_batch = 1
    options.flash_attn_type = int(wanted.flash_attention)
    options.type_k = options.type_v = GGMLQuantizationType[wanted.cache_type]
    options.cb_eval = ctypes.cast(callback, api.ggml_backend_sched_eval_callback)
    context = api.llama_init_from_model(model, options)

    batch = make_batch(api, wanted)
    if api.llama_decode(context, batch):
        raise RuntimeError(f"llama.cpp failed to decode: {library.first_error()}")
    graph = read_graph(library, addresses)
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
    return graph


def make_batch(api: Any, wanted: Pass) -> Any:
    """Deal the tokens out to the sequences in turn."""
    batch = api.llama_batch_init(wanted.tokens, 0, 1)
    batch.n_tokens = wanted.tokens
    for place in range(wanted.tokens):
        position, sequence = divmod(place, wanted.sequences)
        batch.token[place] = place
        batch.pos[place] = position
        batch.n_seq_id[place] = 1
        batch.seq_id[place][0] = sequence
        batch.logits[place] = place >= wanted.tokens - wanted.outputs
    return batch


def main() -> None:
    """Store the graph of each of `PASSES`."""
    library = load_library(None)
    check_layout(library)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: write_model(Path(scratch, f"{name}.gguf"), spec) for name, spec in MODELS.items()}
        for name, wanted in PASSES.items():
            graph = capture(library, paths[wanted.model], wanted)
            (FOLDER / f"{name}.json").write_bytes(msgspec.json.encode(graph) + b"\n")


if __name__ == "__main__":
    main()
