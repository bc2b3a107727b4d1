"""A small Whisper checkpoint with random weights, and its forward pass in plain numpy."""

import json
import math

import numpy as np

from scripts.random_checkpoints import write_safetensors

WIDTH, HEADS, BINS, CONTEXT = 64, 2, 80, 24
CONTROLS = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, _, TRANSCRIBE, UNTIMED = range(26, 33)
SUPPRESSED = [*range(5), *range(START, UNTIMED + 1)]


def make_weights():
    matrices = {"encoder.conv1": (WIDTH, BINS, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    norms = ["encoder.layer_norm", "decoder.layer_norm"]
    for layer in ("encoder.layers.0", "decoder.layers.0", "decoder.layers.1"):
        matrices |= {f"{layer}.fc1": (96, WIDTH), f"{layer}.fc2": (WIDTH, 96)}
        norms.append(f"{layer}.final_layer_norm")
        for block in ("self_attn", "encoder_attn")[: 1 + layer.startswith("decoder")]:
            matrices |= {f"{layer}.{block}.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
            norms.append(f"{layer}.{block}_layer_norm")
    normal = np.random.default_rng(0).standard_normal
    weights = {f"{name}.weight": normal(shape) * 1.5 / math.prod(shape[1:]) ** 0.5 for name, shape in matrices.items()}
    weights |= {f"{name}.weight": 1 + normal(WIDTH) / 8 for name in norms}
    weights |= {n.replace("weight", "bias"): normal(len(w)) / 8 for n, w in weights.items() if "k_proj" not in n}
    tables = {"encoder.embed_positions": 1500, "decoder.embed_positions": CONTEXT, "decoder.embed_tokens": 33}
    weights |= {f"{name}.weight": normal((rows, WIDTH)) / (8 if rows == 33 else 1) for name, rows in tables.items()}
    return {f"model.{name}": values.astype(np.float32) for name, values in weights.items()}


WEIGHTS = make_weights()


def write_whisper(folder):
    config = {"model_type": "whisper", "d_model": WIDTH, "num_mel_bins": BINS, "max_target_positions": CONTEXT}
    config |= {"encoder_layers": 1, "decoder_layers": 2, "vocab_size": 33}
    config |= {"encoder_attention_heads": HEADS, "decoder_attention_heads": HEADS}
    added = [{"id": END + n, "content": f"<|{name}|>", "special": True} for n, name in enumerate(CONTROLS)]
    files = {
        "config": config,
        "generation_config": {"is_multilingual": True, "suppress_tokens": SUPPRESSED, "begin_suppress_tokens": [END]},
        "tokenizer": {"model": {"vocab": {chr(97 + n): n for n in range(26)}, "merges": []}, "added_tokens": added},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    write_safetensors(folder / "model.safetensors", WEIGHTS)
    return folder


def weight(name, part="weight"):
    return WEIGHTS.get(f"model.{name}.{part}", np.zeros(1)).astype(float)


def linear(name, x):
    return x @ weight(name).T + weight(name, "bias")


def norm(name, x):
    return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * weight(name) + weight(name, "bias")


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def attend(name, x, other=None, causal=False):
    normed = norm(f"{name}_layer_norm", x)
    inputs = zip("qkv", (normed, *[normed if other is None else other] * 2), strict=True)
    q, k, v = (np.stack(np.split(linear(f"{name}.{n}_proj", source), HEADS, 1)) for n, source in inputs)
    chances = np.exp(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5)
    chances = np.tril(chances) if causal else chances
    return x + linear(f"{name}.out_proj", np.hstack(chances / chances.sum(2, keepdims=True) @ v))


def mlp(layer, x):
    return x + linear(f"{layer}.fc2", gelu(linear(f"{layer}.fc1", norm(f"{layer}.final_layer_norm", x))))


def plain_encoding(x):
    for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
        padded = np.pad(x, ((1, 1), (0, 0)))
        taps = (padded[tap : tap + len(x) : stride] @ weight(name)[:, :, tap].T for tap in range(3))
        x = gelu(sum(taps) + weight(name, "bias"))
    x = attend("encoder.layers.0.self_attn", x + weight("encoder.embed_positions"))
    return norm("encoder.layer_norm", mlp("encoder.layers.0", x))


def plain_logits(encoding, ids):
    x = weight("decoder.embed_tokens")[ids] + weight("decoder.embed_positions")[: len(ids)]
    for layer in ("decoder.layers.0", "decoder.layers.1"):
        x = mlp(layer, attend(f"{layer}.encoder_attn", attend(f"{layer}.self_attn", x, causal=True), encoding))
    return norm("decoder.layer_norm", x) @ weight("decoder.embed_tokens").T
