import pytest
from msgspec.structs import replace

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.summary import PassInfo, describe_model, describe_pass
from llmtop.engine.model import summary
from llmtop.engine.model.file import ModelFile
from llmtop.engine.records.descriptions import ModelInfo
from scripts.random_models import write_model
from scripts.store_graphs import MODELS, PASSES
from tests.graphs import stored, with_product_on_device, without_names


@pytest.mark.parametrize("model", MODELS)
def test_a_graph_tells_what_the_file_tells(model, tmp_path):
    from_file = summary.describe_model(ModelFile(write_model(tmp_path / "model.gguf", MODELS[model])))
    from_graph = describe_model(without_names(stored(f"{model}-decode")), from_file.name, from_file.path)
    assert from_graph == replace(from_file, architecture="", trained_context=None)
    assert list(from_graph.types) == ["Q8_0", "F32"]


def test_a_weight_that_is_sent_to_a_device_counts_once():
    graph = stored("dense-batch")
    moved = with_product_on_device(graph, "blk.0.ffn_up.weight", "CUDA0", "CUDA0")
    assert describe_model(moved, "dense") == describe_model(graph, "dense")


@pytest.mark.parametrize("name", PASSES)
def test_a_graph_tells_the_size_of_its_pass(name):
    asked = PASSES[name]
    assert describe_pass(without_names(stored(name))) == PassInfo(asked.tokens, asked.outputs, uses_every_expert=False)


def test_a_warm_up_pass_is_told_by_its_experts():
    graph = stored("experts-decode")
    tensors = [
        replace(each, shape=(each.shape[0], 8, 1, 1)) if each.op == "MUL_MAT_ID" else each for each in graph.tensors
    ]
    assert describe_pass(Graph(tensors, graph.nodes)).uses_every_expert


def test_an_empty_graph_tells_nothing():
    assert describe_pass(Graph([], [])) == PassInfo(tokens=None, outputs=None, uses_every_expert=False)
    assert describe_model(Graph([], []), "empty") == ModelInfo(name="empty")
