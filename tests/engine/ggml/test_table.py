import pytest

from llmtop.engine.ggml.graph import Graph
from llmtop.engine.ggml.stages import NO_STAGE
from llmtop.engine.ggml.table import StageTable
from llmtop.engine.records.stages import SAMPLE
from tests.graphs import stored, with_product_on_device


def stages_that_ran(table, stage_map):
    return {table.stages[index].key for index in stage_map.stage_of_node if index != NO_STAGE}


def test_later_passes_find_the_stages_of_the_first():
    table = StageTable()
    decode = table.add(stored("dense-decode"), tokens=1)
    first = list(table.stages)
    streams = table.add(stored("dense-streams-no-flash"), tokens=6)
    assert table.stages == first
    assert stages_that_ran(table, streams) == stages_that_ran(table, decode) == {stage.key for stage in first}


def test_a_pass_without_logits_does_not_run_the_head():
    table = StageTable()
    ran = stages_that_ran(table, table.add(stored("dense-no-logits"), tokens=7))
    idle = {stage.name for stage in table.stages if stage.key not in ran}
    assert idle == {"select_rows", "residual", "ffn_norm", "ffn_gate", "ffn_up", "ffn_act", "ffn_down"} | {
        "output_norm",
        "output",
    }


@pytest.mark.parametrize(("buffer", "device"), [("CUDA0", "CUDA0"), ("RPC0[127.0.0.1:50052]", "RPC0")])
def test_a_stage_that_moves_to_a_device_is_added_at_the_end(buffer, device):
    table = StageTable()
    graph = stored("dense-batch")
    on_host = table.add(graph, tokens=7)
    known = len(table.stages)
    moved = table.add(with_product_on_device(graph, "blk.1.ffn_up.weight", buffer, device), tokens=7)

    [(before, after)] = [
        pair for pair in zip(on_host.stage_of_node, moved.stage_of_node, strict=True) if pair[0] != pair[1]
    ]
    assert after == known == len(table.stages) - 1
    assert table.stages[after].key == (("decoder", 1, "ffn_up"), device)
    assert table.stages[after].cost == table.stages[before].cost
    assert table.stages[after].tensors == table.stages[before].tensors


def test_routed_products_are_numbered_by_the_table():
    table = StageTable()
    assert table.index_of(SAMPLE) == 0
    graph = stored("experts-decode")
    stage_map = table.add(graph, tokens=1)
    first = stage_map.routed[0]
    assert table.stages[first.stage].identity == ("decoder", 0, "ffn_gate_exps")
    assert stage_map.stage_of_node[first.node] == first.stage


def test_any_part_of_a_graph_can_be_added():
    """A program whose scheduler cannot be watched shows only the splits that run on the processor."""
    graph = stored("hybrid-streams")
    table = StageTable()
    for start in range(0, len(graph.nodes), 7):
        nodes = graph.nodes[start : start + 7]
        assert len(table.add(Graph(graph.tensors, nodes), tokens=6).stage_of_node) == len(nodes)
    whole = StageTable()
    whole.add(graph, tokens=6)
    assert {stage.key for stage in table.stages if stage.matmul} == {
        stage.key for stage in whole.stages if stage.matmul
    }
