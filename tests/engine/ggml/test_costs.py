"""Each figure is worked out from the shapes that tests/graphs.py lists."""

import pytest

from llmtop.engine.ggml.stages import stages_of
from llmtop.engine.records.stages import Amount, Cost
from tests.graphs import stages_by_name, stored

DENSE = ["dense-decode", "dense-batch", "dense-no-logits", "dense-streams", "dense-streams-no-flash"]


def q8_bytes(weights):
    return weights // 32 * 34


def costs_of(name):
    return {key: stage.cost for key, stage in stages_by_name(name).items()}


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_model_costs_the_same_whichever_pass_is_counted(name):
    costs = costs_of(name)
    assert costs[None, "token_embd"] == Cost(Amount(per_token=q8_bytes(64)), Amount(per_token=64))
    assert costs[0, "attn_q"] == Cost(Amount(fixed=q8_bytes(128 * 64)), Amount(per_token=2 * 128 * 64))
    assert costs[0, "ffn_down"] == Cost(Amount(fixed=q8_bytes(64 * 96)), Amount(per_token=2 * 64 * 96))
    # Two sums of 64 elements, each of which reads a float32 and writes one.
    assert costs[0, "residual"] == Cost(Amount(per_token=2 * 64 * 8), Amount(per_token=2 * 64))
    # A key and a value of 2 heads in float16. Each of the 4 query heads multiplies and adds with both.
    assert costs[0, "kv_store"] == Cost(Amount(per_token=2 * 2 * 32 * 2))
    assert costs[0, "attn_core"] == Cost(Amount(per_position=2 * 2 * 32 * 2), Amount(per_position=4 * 2 * 2 * 32))


@pytest.mark.parametrize("name", DENSE)
def test_what_follows_the_choice_of_rows_grows_with_the_outputs(name):
    costs = costs_of(name)
    assert costs[1, "attn_output"].flops == Amount(per_token=2 * 64 * 128)
    assert costs[1, "select_rows"].bytes == Amount(per_output=2 * 64 * 8)
    assert costs[1, "ffn_up"].flops == Amount(per_output=2 * 96 * 64)
    assert costs[1, "ffn_act"].flops == Amount(per_output=96)
    assert costs[None, "output"] == Cost(Amount(fixed=q8_bytes(320 * 64)), Amount(per_output=2 * 320 * 64))


@pytest.mark.parametrize(("name", "size"), [("dense-f32-cache", 128 * 4), ("dense-q8-cache", q8_bytes(128))])
def test_the_cache_counts_in_its_own_type(name, size):
    costs = costs_of(name)
    assert costs[1, "kv_store"].bytes == Amount(per_token=size)
    assert costs[1, "attn_core"].bytes == Amount(per_position=size)


def test_a_window_limits_only_the_attention_of_its_layer():
    stages = stages_by_name("dense-decode", windows={1: 9})
    assert {key: stage.cost.window for key, stage in stages.items() if stage.cost.window} == {(1, "attn_core"): 9}


@pytest.mark.parametrize("name", ["experts-decode", "experts-batch", "experts-no-logits"])
def test_three_of_eight_experts_count(name):
    costs = costs_of(name)
    assert costs[0, "ffn_gate_inp"] == Cost(Amount(fixed=8 * 64 * 4), Amount(per_token=2 * 8 * 64))
    assert costs[0, "ffn_up_exps"] == Cost(Amount(fixed=3 * q8_bytes(96 * 64)), Amount(per_token=3 * 2 * 96 * 64))
    assert costs[1, "ffn_down_exps"] == Cost(Amount(fixed=3 * q8_bytes(64 * 96)), Amount(per_output=3 * 2 * 64 * 96))
    assert costs[0, "ffn_combine"].flops == Amount(per_token=3 * 64 + 2 * 64)  # three products and two sums


def test_each_routed_product_tells_the_bytes_of_one_expert():
    found = stages_of(stored("experts-batch"), 7)
    routed = [(found.stages[product.stage].identity[1:], product.expert_bytes) for product in found.routed]
    names = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    assert routed == [((layer, name), q8_bytes(96 * 64)) for layer in (0, 1) for name in names]


@pytest.mark.parametrize("name", ["hybrid-decode", "hybrid-streams"])
def test_recurrent_state_does_not_grow_with_tokens_or_positions(name):
    costs = costs_of(name)
    state = 4 * 16 * 16  # 4 heads of 16 by 16
    history = 3 * 128  # the convolution's last 3 inputs
    assert costs[0, "ssm_delta"].flops.fixed == state
    # Both are fetched and stored. The history is also joined to the new tokens.
    assert costs[0, "ssm_state"].bytes.fixed == 8 * (2 * state + 3 * history)
    assert costs[0, "ssm_out"] == Cost(Amount(fixed=q8_bytes(64 * 64)), Amount(per_token=2 * 64 * 64))
    assert [key for key, cost in costs.items() if cost.bytes.per_position] == [(3, "attn_core")]
