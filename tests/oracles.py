"""Independent references: llama.cpp through its own Python class, and a Llama in plain numpy."""

import importlib.util

import gguf
import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(
    importlib.util.find_spec("llama_cpp") is None, reason="compares with llama.cpp: install the extra 'llamacpp'"
)


def llama_cpp_logits(path, ids, *, exact=True):
    """Exact means a float32 cache and no flash attention."""
    from llama_cpp import Llama

    caches = {"type_k": 0, "type_v": 0} if exact else {"flash_attn": True}
    model = Llama(str(path), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1, **caches)
    model.eval(ids)
    logits = np.array(model.scores[: len(ids)])
    model.close()
    return logits


def plain_llama_logits(path, ids):
    reader = gguf.GGUFReader(path)
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in reader.tensors}
    layers, heads, kv_heads, base, epsilon = (
        reader.fields[f"llama.{key}"].contents()
        for key in (
            "block_count",
            "attention.head_count",
            "attention.head_count_kv",
            "rope.freq_base",
            "attention.layer_norm_rms_epsilon",
        )
    )

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[f"{name}.weight"]

    def turn(x):
        angles = np.arange(len(ids))[:, None, None] * base ** -(np.arange(0, x.shape[2], 2) / x.shape[2])
        return (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)

    x = weights["token_embd.weight"][ids]
    for layer in (f"blk.{n}" for n in range(layers)):
        h = norm(x, f"{layer}.attn_norm")
        q, k, v = (
            (h @ weights[f"{layer}.attn_{name}.weight"].T).reshape(len(ids), count, -1)
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        scores = np.einsum("qhd,khd->hqk", turn(q), turn(k).repeat(heads // kv_heads, 1)) / np.sqrt(q.shape[2])
        chances = np.tril(np.exp(scores - scores.max()))
        mixed = np.einsum("hqk,khd->qhd", chances / chances.sum(-1, keepdims=True), v.repeat(heads // kv_heads, 1))
        x = x + mixed.reshape(len(ids), -1) @ weights[f"{layer}.attn_output.weight"].T
        gate, up = (norm(x, f"{layer}.ffn_norm") @ weights[f"{layer}.ffn_{name}.weight"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.ffn_down.weight"].T
    return norm(x, "output_norm") @ weights.get("output.weight", weights["token_embd.weight"]).T


def llama_cpp_ids(path, texts):
    from llama_cpp import Llama

    model = Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), special=True) for text in texts]
