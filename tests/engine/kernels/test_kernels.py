"""Every kernel against numpy, on each instruction set that this processor has."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
from llvmlite import binding

from llmtop.engine.kernels.attention import attention
from llmtop.engine.kernels.codegen.compiler import Compiler, compiler_for
from llmtop.engine.kernels.codegen.target import available_levels, level_target
from llmtop.engine.kernels.experts import expert_matmul, route
from llmtop.engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES
from llmtop.engine.kernels.kv_cache import kv_store
from llmtop.engine.kernels.matmul import embed, matmul
from llmtop.engine.kernels.pool import Pool
from llmtop.engine.kernels.program import Program
from llmtop.engine.kernels.tape import Tape, TapeSetup
from llmtop.engine.model.header import Tensor
from tests.helpers import our_logits

LEVELS = available_levels()


def tape_for(level, rows, threads=2, **plan):
    return Tape(TapeSetup(level_target(level, binding.get_process_triple()), threads, 700, **plan), rows)


def execute(tape, position, tokens, compiler=None):
    slots = {stage.identity: slot for slot, stage in enumerate(tape.stages())}
    with closing(Pool(compiler or compiler_for(tape.plan.target), tape.plan.threads)) as pool:
        Program(tape.operations, pool, slots, np.zeros(len(slots), np.int64)).run(position, tokens)


def random_matrix(kind, rows, width):
    """Random bytes reach every bit of a format. Blocks whose scale is huge or not finite are drawn again."""
    random, stored = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    if kind in FLOAT_BYTES:
        data = gguf.quantize(random.standard_normal((rows, width), np.float32), stored).view(np.uint8)
    else:
        weights, size = gguf.GGML_QUANT_SIZES[stored]
        blocks = random.integers(0, 256, (120 * rows * width // weights, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, stored)).max(1)
        data = np.resize(blocks[(largest > 0.5) & (largest < 30)], (rows, width // weights * size))
    return Tensor("w", (rows, width), kind, data), gguf.dequantize(data, stored).astype(np.float64)


def exact_inputs(tokens, width):
    """Rounding these to bytes loses nothing, so a product must be right to float precision."""
    random = np.random.default_rng(1)
    x = random.integers(-127, 128, (tokens, width)).astype(np.float32)
    x[:, ::16] = 127
    return x * random.uniform(0.001, 0.01, (tokens, width // 32 + 1)).astype(np.float32).repeat(32, 1)[:, :width]


def width_for(kind):
    return 353 if kind in FLOAT_BYTES else 512 if BLOCK_FORMATS[kind].block_weights == 256 else 352


@pytest.mark.parametrize("kind", [*FLOAT_BYTES, *BLOCK_FORMATS])
@pytest.mark.parametrize("level", LEVELS)
def test_products_and_rows_equal_ggufs(level, kind):
    weight, floats = random_matrix(kind, 203, width_for(kind))
    for rows, tokens in ((1, 1), (40, 37)):
        tape, x = tape_for(level, rows), exact_inputs(rows, weight.shape[1])
        out, looked_up = matmul(tape, "ffn_up", weight, x), embed(tape, "token_embd", weight)
        tape.ids[:] = 202 - np.arange(rows)
        execute(tape, 0, tokens)
        expected = x[:tokens] @ floats.T
        np.testing.assert_allclose(out[:tokens], expected, atol=1e-5 * np.abs(expected).max())
        np.testing.assert_allclose(looked_up[:tokens], floats[tape.ids[:tokens]], atol=2e-5)


@pytest.mark.parametrize(("kind", "rows"), [("Q4_K", 70), ("Q8_0", 70), ("F16", 70), ("Q8_0", 5)])
@pytest.mark.parametrize("inputs_per_token", [1, 2])
@pytest.mark.parametrize("level", LEVELS)
def test_grouped_experts_equal_a_product_for_each_token(level, inputs_per_token, kind, rows):
    experts, used, tokens, width = 9, 2, 37, width_for(kind)
    flat, floats = random_matrix(kind, experts * rows, width)
    weight = Tensor("w", (experts, rows, width), kind, flat.data)
    # Expert 0 gets every token, 1 gets a single one, 2 gets none, and the others share the rest.
    logits = np.random.default_rng(3).standard_normal((40, experts), np.float32)
    logits[:, :3] = 9, -9, -9
    logits[5, 1] = 8
    x = exact_inputs(40 * inputs_per_token, width)
    tape = tape_for(level, 40)
    out = expert_matmul(tape, "ffn_up_exps", weight, x.reshape(40, -1), route(tape, logits, used))
    execute(tape, 0, tokens)

    chosen = np.argsort(-logits[:tokens])[:, :used]
    inputs = np.broadcast_to(x.reshape(40, -1, width)[:tokens], (tokens, used, width))
    expected = np.einsum("tsrw,tsw->tsr", floats.reshape(weight.shape)[chosen], inputs).reshape(tokens, -1)
    np.testing.assert_allclose(out[:tokens], expected, atol=1e-5 * np.abs(expected).max())
    assert not out[tokens:].any()


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
@pytest.mark.parametrize("level", LEVELS)
def test_the_largest_quants_and_inputs_overflow_no_integer_sum(level, kind):
    weight, _ = random_matrix(kind, 40, width_for(kind))
    stored = gguf.GGMLQuantizationType[kind]
    blocks = weight.data.reshape(-1, gguf.GGML_QUANT_SIZES[stored][1])
    for byte in range(blocks.shape[1]):  # Set all bits, except where that makes a scale huge or not finite.
        before = blocks[:, byte].copy()
        blocks[:, byte] = 255
        with np.errstate(all="ignore"):
            if not np.abs(gguf.dequantize(blocks, stored)).max() < 1e4:
                blocks[:, byte] = before
    floats = gguf.dequantize(weight.data, stored).astype(np.float64)
    for tokens in (1, 5):
        tape, x = tape_for(level, tokens), np.ones((tokens, weight.shape[1]), np.float32)
        out = matmul(tape, "ffn_up", weight, x)
        execute(tape, 0, tokens)
        np.testing.assert_allclose(out, x @ floats.T, atol=1e-5 * np.abs(floats).sum(1).max())


@pytest.mark.parametrize("kind", ["Q4_K", "F32"])
def test_products_with_sixteen_lanes_on_any_processor(kind):
    """AVX-512's tiles are twice as wide. The portable instructions check that layout where the processor lacks it."""
    wide = replace(level_target("portable", binding.get_process_triple()), lanes=16)
    weight, floats = random_matrix(kind, 75, width_for(kind))
    tape, x = Tape(TapeSetup(wide, 2, 700), 10), exact_inputs(10, weight.shape[1])
    out = matmul(tape, "ffn_up", weight, x)
    execute(tape, 0, 10)
    expected = x @ floats.T
    np.testing.assert_allclose(out, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ3_S", "IQ1_M", "TQ2_0"])
def test_other_types_take_the_general_path_and_say_so(kind):
    (weight, floats), tape, x = random_matrix(kind, 20, 256), tape_for(LEVELS[0], 3), exact_inputs(3, 256)
    out = matmul(tape, "ffn_up", weight, x)
    execute(tape, 0, 3)
    np.testing.assert_allclose(out, x @ floats.T, atol=1e-3)
    assert tape.stages()[0].kernel == "general"


@pytest.mark.parametrize("rows", [1, 5])
def test_nan_passes_through_a_quantized_product(rows):
    tape, x = tape_for(LEVELS[0], rows), exact_inputs(rows, 352)
    x[0, 9] = np.nan
    out = matmul(tape, "ffn_up", random_matrix("Q4_0", 8, 352)[0], x)
    execute(tape, 0, rows)
    assert np.isnan(out[0]).all() and np.isfinite(out[1:]).all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "keys", "sizes", "options"),
    [
        (9, 3, 1, 613, (64, 64), {}),
        (8, 1, 1, 300, (32, 32), {"window": 70}),
        (4, 2, 45, 200, (80, 96), {}),
        (4, 4, 70, 70, (24, 20), {"window": 17}),
        (2, 2, 33, 150, (64, 64), {"length": 150}),
    ],
)
@pytest.mark.parametrize("cache", [np.float32, np.float16])
@pytest.mark.parametrize("level", LEVELS)
def test_tiled_attention_equals_its_definition(level, cache, heads, kv_heads, queries, keys, sizes, options):
    random = np.random.default_rng(2)
    q = random.standard_normal((queries, heads, sizes[0]), np.float32)
    k, v = (random.standard_normal((keys, kv_heads, size)).astype(cache).astype(np.float32) for size in sizes)
    filling, tape = (tape_for(level, rows, cache_type=cache) for rows in (keys, queries))
    stored = kv_store(filling, k.reshape(keys, -1), v.reshape(keys, -1), kv_heads)
    out = attention(tape, q.reshape(queries, -1), stored, 0.3, **options)
    execute(filling, 0, keys)
    execute(tape, keys - queries, queries)
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    weights = np.exp(0.3 * np.einsum("qhd,khd->hqk", q.astype(float), k.repeat(heads // kv_heads, 1)))
    weights *= "length" in options or (age >= 0) & (age < options.get("window", keys))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v.repeat(heads // kv_heads, 1))
    np.testing.assert_allclose(out, expected.reshape(queries, -1), atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen35moe", "gpt-oss", "lfm2"])
@pytest.mark.parametrize("level", LEVELS[1:])
def test_whole_models_on_lower_instruction_sets(family, monkeypatch, level, name):
    path = family(name)
    monkeypatch.setenv("LLMTOP_ISA", level)
    assert np.abs(our_logits(path, batch=13) - our_logits(path, kernels="reference")).max() < 5e-4


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_every_chunk_runs_on_any_number_of_threads(threads):
    (weight, floats), tape, x = random_matrix("F32", 3000, 353), tape_for(LEVELS[0], 1, threads), exact_inputs(1, 353)
    outputs = [matmul(tape, f"ffn_{number}", weight, x) for number in range(30)]
    execute(tape, 0, 1)
    np.testing.assert_allclose(np.concatenate(outputs), np.tile(x @ floats.T, (30, 1)), atol=1e-3)


def test_a_damaged_kernel_cache_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path))
    (weight, floats), tape, x = random_matrix("F32", 8, 353), tape_for(LEVELS[0], 1), exact_inputs(1, 353)
    out = matmul(tape, "ffn_up", weight, x)
    execute(tape, 0, 1, Compiler(tape.plan.target))
    cached = {path: path.read_bytes() for path in tmp_path.rglob("*.o")}
    for path, code in cached.items():
        path.write_bytes(code[:-40])
    out[:] = 0
    execute(tape, 0, 1, Compiler(tape.plan.target))
    np.testing.assert_allclose(out, x @ floats.T, atol=1e-3)
    assert cached and all(len(path.read_bytes()) == len(code) for path, code in cached.items())
