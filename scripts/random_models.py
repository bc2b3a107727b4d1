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

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Spec:
    architecture: str = "llama"
    layers: int = 2
    width: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    hidden: int = 96
    vocabulary: int = 320
    experts: int = 0
    used: int = 2
    state_size: int = 16  # of a DeltaNet head
    value_heads: int = 4
    tied: bool = False
    fused: bool = False
    biases: tuple[str, ...] = ()
    kind: str = "F32"
    seed: int = 0
    keys: dict[str, Any] = field(default_factory=dict)  # those with a dot first are the architecture's; None removes
    extra: Shapes = field(default_factory=dict)


def attention(spec: Spec, *, norms: bool = False, size: int = 0, query_copies: int = 1) -> Shapes:
    size = size or spec.head_size
    rows = {"attn_q": query_copies * spec.heads * size, "attn_k": spec.kv_heads * size, "attn_v": spec.kv_heads * size}
    rows = {"attn_qkv": sum(rows.values())} if spec.fused and not spec.experts else rows
    shapes: Shapes = {name: (count, spec.width) for name, count in rows.items()} | {
        "attn_output": (spec.width, spec.heads * size)
    }
    return shapes | ({"attn_q_norm": (size,), "attn_k_norm": (size,)} if norms else {})


def dense(spec: Spec, suffix: str = "") -> Shapes:
    inward = spec.hidden, spec.width
    return {f"ffn_gate{suffix}": inward, f"ffn_up{suffix}": inward, f"ffn_down{suffix}": inward[::-1]}


def mlp(spec: Spec) -> Shapes:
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
    return dict.fromkeys(("attn_norm", *names), (spec.width,))


def llama(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "ffn_norm") | attention(spec, norms=spec.architecture.startswith("qwen3")) | mlp(spec)


def phi3(spec: Spec, _layer: int) -> Shapes:
    fused = {"ffn_up": (2 * spec.hidden, spec.width), "ffn_down": (spec.width, spec.hidden)}
    return norms(spec, "ffn_norm") | attention(spec) | fused


def gemma3(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "ffn_norm", "post_attention_norm", "post_ffw_norm") | attention(spec, norms=True) | dense(spec)


def gemma4(spec: Spec, layer: int) -> Shapes:
    slides = spec.keys[".attention.sliding_window_pattern"][layer]
    extra = spec.keys[".embedding_length_per_layer_input"]
    shapes = gemma3(spec, layer) | attention(spec, norms=True, size=spec.keys[".attention.key_length_swa"] * slides)
    if spec.experts:
        shapes |= mlp(spec) | norms(spec, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale")
        shapes = {name: shape for name, shape in shapes.items() if slides or name != "attn_v"} | {
            "ffn_down_exps.scale": (spec.experts,)
        }
    if extra:
        shapes |= {"inp_gate": (extra, spec.width), "proj": (spec.width, extra), "post_norm": (spec.width,)}
    return shapes | {"layer_output_scale": (1,)}


def lfm2(spec: Spec, layer: int) -> Shapes:
    mixer: Shapes = {
        "conv": (spec.width, 3),
        "in_proj": (3 * spec.width, spec.width),
        "out_proj": (spec.width, spec.width),
    }
    mixer = {f"shortconv.{name}": shape for name, shape in mixer.items()}
    return norms(spec, "ffn_norm") | dense(spec) | (attention(spec, norms=True) if layer % 2 else mixer)


def gpt_oss(spec: Spec, _layer: int) -> Shapes:
    return norms(spec, "post_attention_norm") | attention(spec) | mlp(spec) | {"attn_sinks": (spec.heads,)}


def qwen35(spec: Spec, layer: int) -> Shapes:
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
    **{"phi3": phi3, "gemma3": gemma3, "gemma4": gemma4, "lfm2": lfm2},
    **{"gpt-oss": gpt_oss, "qwen35": qwen35, "qwen35moe": qwen35},
}


def tensor_shapes(spec: Spec) -> Shapes:
    last_norm = "token_embd_norm" if spec.architecture == "lfm2" else "output_norm"
    shapes: Shapes = {"token_embd.weight": (spec.vocabulary, spec.width), f"{last_norm}.weight": (spec.width,)}
    shapes |= {} if spec.tied else {"output.weight": (spec.vocabulary, spec.width)}
    for layer in range(spec.layers):
        for name, shape in LAYERS.get(spec.architecture, llama)(spec, layer).items():
            suffix = "" if name.endswith((".scale", ".bias", "ssm_a")) else ".weight"
            shapes[f"blk.{layer}.{name}{suffix}"] = shape
            shapes |= {f"blk.{layer}.{name}.bias": shape[:-1]} if name in spec.biases else {}
    return shapes | spec.extra


def metadata(spec: Spec) -> dict[str, Any]:
    words = ["<|endoftext|>", "▁", "▁the", "▁a", "th", "he", "▁th", "ing", "in", *"abcdefghijklmnopqrstuvwxyz"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    tokens += [f"▁w{number}" for number in range(spec.vocabulary - len(tokens))]
    keys = {
        **{".block_count": spec.layers, ".context_length": 8192, ".embedding_length": spec.width},
        **{".feed_forward_length": spec.hidden, ".attention.layer_norm_rms_epsilon": 1e-5, ".rope.freq_base": 5000.0},
        **{".attention.head_count": spec.heads, ".attention.head_count_kv": spec.kv_heads},
        **{".attention.key_length": spec.head_size, ".attention.value_length": spec.head_size},
        **{
            "general.name": f"random {spec.architecture}",
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": tokens,
        },
        "tokenizer.ggml.scores": [-float(number) for number in range(len(tokens))],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259),
    }
    if spec.experts:
        keys |= {
            ".expert_count": spec.experts,
            ".expert_used_count": spec.used,
            ".expert_feed_forward_length": spec.hidden,
        }
    if spec.architecture.startswith("qwen35"):
        ssm = {"conv_kernel": 4, "state_size": spec.state_size, "time_step_rank": spec.value_heads}
        ssm |= {"group_count": spec.value_heads // 2, "inner_size": spec.value_heads * spec.state_size}
        eighth = spec.head_size // 16
        keys |= {f".ssm.{key}": value for key, value in ssm.items()} | {".rope.dimension_count": spec.head_size // 2}
        keys |= {
            ".rope.dimension_sections": [2 * eighth, eighth, eighth, 0],
            ".expert_shared_feed_forward_length": spec.hidden,
        }
    if spec.architecture == "lfm2":
        keys |= {
            ".shortconv.l_cache": 3,
            ".attention.head_count_kv": [n % 2 * spec.kv_heads for n in range(spec.layers)],
        }
    return {key: value for key, value in (keys | spec.keys).items() if value is not None}


def weights(spec: Spec) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(spec.seed)
    for name, shape in tensor_shapes(spec).items():
        values: np.ndarray = random.standard_normal(shape, np.float32)
        if "rope_" in name or name.endswith("ssm_a"):
            values = (1 + np.abs(values)) * (-0.2 if name.endswith("ssm_a") else 1)
        elif "norm" in name or "scale" in name:
            values = 1 + values / 8
        elif not name.endswith(("bias", "sinks.weight")):
            values *= shape[-1] ** -0.5
        yield name, values


def write_model(path: Path, spec: Spec, tensors: Iterable[tuple[str, np.ndarray]] = (), **writer_options: Any) -> Path:
    writer = gguf.GGUFWriter(path, spec.architecture, **writer_options)
    for key, value in metadata(spec).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(spec.architecture * key.startswith(".") + key, value, kind)
    for name, values in tensors or weights(spec):
        stays_float = values.ndim == 1 or values.shape[-1] % 32 or name.endswith(("bias", "gate_inp.weight"))
        stored = gguf.GGMLQuantizationType["F32" if stays_float else spec.kind]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(source: Path, target: Path, mix: str) -> Path:
    """With llama.cpp, since `gguf` cannot write K-quants."""
    llama_cpp = importlib.import_module("llama_cpp")

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target
