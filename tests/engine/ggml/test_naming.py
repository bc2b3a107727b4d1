import pytest
from msgspec.structs import replace

from llmtop.engine.ggml.graph import VIEW_OPS, Graph, Tensor
from llmtop.engine.ggml.stages import NO_STAGE, stages_of
from llmtop.engine.records.stages import TensorInfo
from tests.graphs import TOKENS, stages_by_name, stored, without_names

ATTENTION = {"attn_norm", "attn_q", "attn_k", "attn_v", "rope", "kv_store", "attn_core", "attn_output", "residual"}
HEAD_NORMS = {"attn_q_norm", "attn_k_norm"}
MLP = {"ffn_gate", "ffn_up", "ffn_act", "ffn_down"}
EXPERTS = {"ffn_gate_inp", "ffn_route", "ffn_gate_exps", "ffn_up_exps", "ffn_act", "ffn_down_exps", "ffn_combine"}
DELTA_NET = {"attn_norm", "attn_qkv", "attn_gate", "residual"} | {
    f"ssm_{part}" for part in ("state", "conv1d", "alpha", "beta", "delta", "norm", "gating", "out")
}


def names_in(stages, layer):
    return {name for stage_layer, name in stages if stage_layer == layer}


def names_of_nodes(graph, tokens=1):
    found = stages_of(graph, tokens)
    return [None if stage == NO_STAGE else found.stages[stage].identity[1:] for stage in found.stage_of_node]


def fragment(*lines):
    """Builds a graph from (name, operation, names of sources). A source that no line computes is a leaf."""
    tensors = []
    indices = {}
    nodes = []
    for name, op, *sources in lines:
        for leaf in (source for source in sources if source not in indices):
            indices[leaf] = len(tensors)
            tensors.append(Tensor(leaf, "NONE", "f32", (8, 1, 1, 1), 32, is_weight=leaf.startswith("blk.")))
        indices[name] = len(tensors)
        nodes.append(len(tensors))
        tensors.append(Tensor(name, op, "f32", (8, 1, 1, 1), 32, sources=tuple(indices[each] for each in sources)))
    return Graph(tensors, nodes)


@pytest.mark.parametrize(
    ("name", "layer", "expected"),
    [
        ("dense-decode", None, {"token_embd", "output_norm", "output"}),
        ("dense-decode", 0, ATTENTION | MLP | {"ffn_norm"}),
        ("dense-streams-no-flash", 1, ATTENTION | MLP | {"ffn_norm", "select_rows"}),
        ("experts-batch", 0, ATTENTION | HEAD_NORMS | EXPERTS | {"ffn_norm"}),
        ("hybrid-streams", 0, DELTA_NET | MLP | {"post_attention_norm"}),
        ("hybrid-decode", 3, ATTENTION | HEAD_NORMS | MLP | {"attn_gating", "post_attention_norm", "select_rows"}),
    ],
)
def test_a_layer_has_the_stages_of_its_architecture(name, layer, expected):
    assert names_in(stages_by_name(name), layer) == expected


def test_a_stage_tells_its_group_its_weights_and_its_operations():
    stages = stages_by_name("experts-decode")
    up = stages[1, "ffn_up_exps"]
    assert (up.group, up.matmul, up.kernel, up.device) == ("mlp", True, "mul_mat_id", "cpu")
    assert up.tensors == (TensorInfo("blk.1.ffn_up_exps.weight", (8, 96, 64), "Q8_0"),)
    norm = stages[1, "attn_norm"]
    assert (norm.group, norm.matmul, norm.kernel) == ("norm", False, "rms_norm mul")


def test_a_tied_head_is_not_taken_for_the_embedding():
    stages = stages_by_name("dense-decode")
    assert stages[None, "output"].tensors == (TensorInfo("token_embd.weight", (320, 64), "Q8_0"),)
    assert stages[None, "token_embd"].kernel == "get_rows"


@pytest.mark.parametrize("name", [name for name in TOKENS if not name.startswith("hybrid")])
def test_the_names_of_the_weights_are_enough(name):
    graph = stored(name)
    assert stages_of(without_names(graph), TOKENS[name]) == stages_of(graph, TOKENS[name])


def test_unnamed_recurrent_state_is_found():
    named = stages_by_name("hybrid-streams")
    unnamed = stages_by_name("hybrid-streams", without_names(stored("hybrid-streams")))
    assert unnamed.keys() == named.keys()
    assert unnamed[1, "ssm_state"].cost.bytes.fixed == named[1, "ssm_state"].cost.bytes.fixed


@pytest.mark.parametrize("name", TOKENS)
def test_views_may_be_left_out_of_the_nodes(name):
    graph = stored(name)
    working = Graph(graph.tensors, [node for node in graph.nodes if graph.tensors[node].op not in VIEW_OPS])
    assert stages_of(working, TOKENS[name]).stages == stages_of(graph, TOKENS[name]).stages


def test_a_build_without_the_compute_flag_runs_every_node():
    graph = fragment(("q", "MUL_MAT", "blk.0.attn_q.weight", "x"), ("k", "MUL_MAT", "blk.0.attn_k.weight", "x"))
    assert names_of_nodes(graph) == [(0, "attn_q"), (0, "attn_k")]
    graph.tensors[graph.nodes[0]] = replace(graph.tensors[graph.nodes[0]], flags=16)
    assert names_of_nodes(graph) == [(0, "attn_q"), None]


def test_the_sum_in_an_unfused_delta_rule_is_no_residual():
    graph = fragment(
        ("convolved", "MUL", "x", "blk.2.ssm_conv1d.weight"),
        ("key", "L2_NORM", "convolved"),
        ("update", "MUL", "key", "value"),
        ("state", "ADD", "decayed", "update"),
        ("out", "MUL_MAT", "blk.2.ssm_out.weight", "state"),
        ("stream", "ADD", "out", "x"),
    )
    expected = ["ssm_conv1d", "ssm_delta", "ssm_delta", "ssm_delta", "ssm_out", "residual"]
    assert names_of_nodes(graph) == [(2, name) for name in expected]


def test_a_gate_keeps_its_product_when_a_backend_reorders_the_nodes():
    graph = fragment(
        ("gate-3", "SIGMOID", "x"),
        ("attention", "FLASH_ATTN_EXT", "q", "k", "v"),
        ("gated", "MUL", "attention", "gate-3"),
    )
    assert names_of_nodes(graph) == [(3, "attn_gating"), (3, "attn_core"), (3, "attn_gating")]


def test_fetching_the_scales_of_experts_is_no_choice_of_output_rows():
    graph = fragment(
        ("scores", "MUL_MAT", "blk.0.ffn_gate_inp.weight", "x"),
        ("chosen", "ARGSORT", "scores"),
        ("down", "MUL_MAT_ID", "blk.0.ffn_down_exps.weight", "x", "chosen"),
        ("scales", "REPEAT", "blk.0.ffn_down_exps.scale"),
        ("chosen scales", "GET_ROWS", "scales", "chosen"),
    )
    assert names_of_nodes(graph)[-1] == (0, "ffn_combine")


def test_a_large_number_in_a_name_is_no_layer():
    assert names_of_nodes(fragment(("window-32768", "SCALE", "x"))) == [(None, "other")]
