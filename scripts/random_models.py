"""Models of any family and size with seeded random weights, for tests and benchmarks.

Matrices are scaled by 1/√(row length) and norm weights stay near 1; otherwise the logits would hide most mistakes.
"""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]  # by the tensor's name; a matrix is (outputs, inputs)

QUANTIZATION_BLOCK = 32  # weights; a row that is no multiple of it cannot be quantized


@dataclass
class Spec:
    """A model to make up. The defaults give a tiny Llama."""

    architecture: str = "llama"
    layers: int = 2
    width: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    hidden: int = 96
    vocabulary: int = 320
    experts: int = 0
    used: int = 2  # experts for each token
    state_size: int = 16  # of a DeltaNet head
    value_heads: int = 4
    tied: bool = False  # whether the head shares the embedding's weights
    fused: bool = False  # whether Q, K and V are one tensor, or with experts gate and up
    biases: tuple[str, ...] = ()  # the names of a layer's tensors that get a bias
    kind: str = "F32"  # the type of the matrices
    seed: int = 0
    keys: dict[str, Any] = field(default_factory=dict)  # those with a dot first are the architecture's; None removes
    extra: Shapes = field(default_factory=dict)  # further tensors, by their full names


def attention(spec: Spec, *, norms: bool = False, size: int = 0, query_copies: int = 1) -> Shapes:
    """Give attention's tensors. `size` replaces the head size, and a second copy of the queries is their gate."""
    size = size or spec.head_size
    rows = {"attn_q": query_copies * spec.heads * size, "attn_k": spec.kv_heads * size, "attn_v": spec.kv_heads * size}
    if spec.fused and not spec.experts:
        rows = {"attn_qkv": sum(rows.values())}
    shapes: Shapes = {name: (count, spec.width) for name, count in rows.items()}
    shapes["attn_output"] = (spec.width, spec.heads * size)
    if norms:
        shapes |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
    return shapes


def dense(spec: Spec, suffix: str = "") -> Shapes:
    """Give the three matrices of a gated MLP."""
    up = (spec.hidden, spec.width)
    down = (spec.width, spec.hidden)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def mlp(spec: Spec) -> Shapes:
    """Give a dense MLP, or else the experts and their router."""
    if not spec.experts:
        return dense(spec)
    shapes = {name: (spec.experts, *shape) for name, shape in dense(spec, "_exps").items()}
    if spec.fused:
        shapes = {
            "ffn_gate_up_exps": (spec.experts, 2 * spec.hidden, spec.width),
            "ffn_down_exps": shapes["ffn_down_exps"],
        }
    return shapes | {"ffn_gate_inp": (spec.experts, spec.width)}


def norms(spec: Spec, *names: str) -> Shapes:
    """Give the norm before attention, and some more vectors of the model's width."""
    return dict.fromkeys(("attn_norm", *names), (spec.width,))


def llama(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "ffn_norm") | attention(spec, norms=spec.architecture.startswith("qwen3")) | mlp(spec)


def phi3(spec: Spec, _layer: int) -> Shapes:
    fused = {"ffn_up": (2 * spec.hidden, spec.width), "ffn_down": (spec.width, spec.hidden)}
    return norms(spec, "ffn_norm") | attention(spec) | fused


def gemma3(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "ffn_norm", "post_attention_norm", "post_ffw_norm") | attention(spec, norms=True) | dense(spec)


def gemma4(spec: Spec, layer: int) -> Shapes:
    """Give a Gemma 4 layer. One with a sliding window has a head size of its own."""
    slides = spec.keys[".attention.sliding_window_pattern"][layer]
    head_size = spec.keys[".attention.key_length_swa"] if slides else spec.head_size
    shapes = gemma3(spec, layer) | attention(spec, norms=True, size=head_size)
    if spec.experts:
        shapes |= mlp(spec) | norms(spec, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale")
        shapes["ffn_down_exps.scale"] = (spec.experts,)
        if not slides:  # The keys serve as the values too.
            shapes.pop("attn_v", None)
    if inputs := spec.keys[".embedding_length_per_layer_input"]:
        shapes |= {"inp_gate": (inputs, spec.width), "proj": (spec.width, inputs), "post_norm": (spec.width,)}
    return shapes | {"layer_output_scale": (1,)}


def lfm2(spec: Spec, layer: int) -> Shapes:
    """Give an LFM2 layer. The odd ones attend, and the even ones have a short convolution."""
    convolution: Shapes = {
        "shortconv.conv": (spec.width, 3),
        "shortconv.in_proj": (3 * spec.width, spec.width),
        "shortconv.out_proj": (spec.width, spec.width),
    }
    mixer = attention(spec, norms=True) if layer % 2 == 1 else convolution
    return norms(spec, "ffn_norm") | dense(spec) | mixer


def gpt_oss(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "post_attention_norm") | attention(spec) | mlp(spec) | {"attn_sinks": (spec.heads,)}


def qwen35(spec: Spec, layer: int) -> Shapes:
    """Give a Qwen3.5 layer. Every fourth one attends, as do those that predict further tokens. Others are DeltaNet."""
    heads = spec.value_heads
    size = spec.state_size
    width = spec.width
    mixer: Shapes = {
        "attn_qkv": (2 * heads * size, width),
        "attn_gate": (heads * size, width),
        "ssm_out": (width, heads * size),
    }
    mixer |= {"ssm_conv1d": (2 * heads * size, 4), "ssm_dt.bias": (heads,), "ssm_a": (heads,), "ssm_norm": (size,)}
    mixer |= {"ssm_alpha": (heads, width), "ssm_beta": (heads, width)}
    if layer % 4 == 3 or layer >= spec.layers - spec.keys.get(".nextn_predict_layers", 0):
        mixer = attention(spec, norms=True, query_copies=2)
    shared = dense(spec, "_shexp") | {"ffn_gate_inp_shexp": (width,)} if spec.experts else {}
    return norms(spec, "post_attention_norm") | mixer | mlp(spec) | shared


LAYERS: dict[str, Callable[[Spec, int], Shapes]] = {
    "phi3": phi3,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "lfm2": lfm2,
    "gpt-oss": gpt_oss,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
}


def tensor_shapes(spec: Spec) -> Shapes:
    """Give every tensor of a model under its name in the file. A family that is not in `LAYERS` has Llama's layers."""
    last_norm = "token_embd_norm" if spec.architecture == "lfm2" else "output_norm"
    shapes: Shapes = {"token_embd.weight": (spec.vocabulary, spec.width), f"{last_norm}.weight": (spec.width,)}
    if not spec.tied:
        shapes["output.weight"] = (spec.vocabulary, spec.width)
    for layer in range(spec.layers):
        for name, shape in LAYERS.get(spec.architecture, llama)(spec, layer).items():
            suffix = "" if name.endswith((".scale", ".bias", "ssm_a")) else ".weight"
            shapes[f"blk.{layer}.{name}{suffix}"] = shape
            if name in spec.biases:
                shapes[f"blk.{layer}.{name}.bias"] = shape[:-1]
    return shapes | spec.extra


def tokenizer_keys(vocabulary: int) -> dict[str, Any]:
    """Give a SentencePiece tokenizer: three special tokens, all bytes, a few pieces of English, and filler."""
    special = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    words = ["<|endoftext|>", "▁", "▁the", "▁a", "th", "he", "▁th", "ing", "in", *"abcdefghijklmnopqrstuvwxyz"]
    missing = vocabulary - len(special) - len(byte_tokens) - len(words)
    words += [f"▁w{number}" for number in range(missing)]
    tokens = special + byte_tokens + words
    types = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
    types += [gguf.TokenType.BYTE] * len(byte_tokens)
    types += [gguf.TokenType.NORMAL] * len(words)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(number) for number in range(len(tokens))],
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
    }


def qwen35_keys(spec: Spec) -> dict[str, Any]:
    """Give the sizes of DeltaNet, and a RoPE that turns half of each head."""
    quarter_of_pairs = spec.head_size // 16
    return {
        ".ssm.conv_kernel": 4,
        ".ssm.state_size": spec.state_size,
        ".ssm.time_step_rank": spec.value_heads,
        ".ssm.group_count": spec.value_heads // 2,
        ".ssm.inner_size": spec.value_heads * spec.state_size,
        ".rope.dimension_count": spec.head_size // 2,
        ".rope.dimension_sections": [2 * quarter_of_pairs, quarter_of_pairs, quarter_of_pairs, 0],
        ".expert_shared_feed_forward_length": spec.hidden,
    }


def metadata(spec: Spec) -> dict[str, Any]:
    """Give the file's keys. Those that begin with a dot still lack the architecture's name."""
    keys: dict[str, Any] = {
        ".block_count": spec.layers,
        ".context_length": 8192,
        ".embedding_length": spec.width,
        ".feed_forward_length": spec.hidden,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        ".rope.freq_base": 5000.0,
        ".attention.head_count": spec.heads,
        ".attention.head_count_kv": spec.kv_heads,
        ".attention.key_length": spec.head_size,
        ".attention.value_length": spec.head_size,
        "general.name": f"random {spec.architecture}",
    }
    keys |= tokenizer_keys(spec.vocabulary)
    if spec.experts:
        keys[".expert_count"] = spec.experts
        keys[".expert_used_count"] = spec.used
        keys[".expert_feed_forward_length"] = spec.hidden
    if spec.architecture.startswith("qwen35"):
        keys |= qwen35_keys(spec)
    if spec.architecture == "lfm2":
        keys[".shortconv.l_cache"] = 3
        keys[".attention.head_count_kv"] = [spec.kv_heads if layer % 2 == 1 else 0 for layer in range(spec.layers)]
    keys |= spec.keys
    return {key: value for key, value in keys.items() if value is not None}


def weights(spec: Spec) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor's name and its float32 values, which depend only on the spec."""
    random = np.random.default_rng(spec.seed)
    for name, shape in tensor_shapes(spec).items():
        values: np.ndarray = random.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):  # The state decays only if these are negative.
            values = -0.2 * (1 + np.abs(values))
        elif "rope_" in name:  # These divide the frequencies.
            values = 1 + np.abs(values)
        elif "norm" in name or "scale" in name:
            values = 1 + values / 8
        elif not name.endswith(("bias", "sinks.weight")):
            values *= shape[-1] ** -0.5
        yield name, values


def write_model(path: Path, spec: Spec, tensors: Iterable[tuple[str, np.ndarray]] = (), **writer_options: Any) -> Path:
    """Write a GGUF file, and give its path. `tensors` replaces the random weights."""
    writer = gguf.GGUFWriter(path, spec.architecture, **writer_options)
    for key, value in metadata(spec).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            full_key = spec.architecture + key if key.startswith(".") else key
            writer.add_key_value(full_key, value, kind)
    for name, values in tensors or weights(spec):
        has_whole_blocks = values.ndim > 1 and values.shape[-1] % QUANTIZATION_BLOCK == 0
        stays_float = not has_whole_blocks or name.endswith(("bias", "gate_inp.weight"))
        stored = gguf.GGMLQuantizationType["F32" if stays_float else spec.kind]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(source: Path, target: Path, mix: str) -> Path:
    """Quantize a file to a mix such as Q4_K_M. llama.cpp does it, since `gguf` cannot write K-quants."""
    llama_cpp = importlib.import_module("llama_cpp")

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target
